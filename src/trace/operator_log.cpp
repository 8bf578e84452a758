#include "trace/operator_log.h"

#include <fcntl.h>

#include <bit>
#include <string_view>
#include <utility>

#include "support/error.h"
#include "trace/hasher.h"

namespace detddp::detail {
namespace {

thread_local OperatorLog* current_log = nullptr;

bool is_operator(const at::RecordFunction& call) {
  return call.scope() == at::RecordScope::FUNCTION && call.operator_name().has_value();
}

void hash_result(Hasher& hasher, const c10::IValue& result) {
  if (result.isTensor()) {
    const at::Tensor& tensor = result.toTensor();
    if (tensor.defined() && tensor.is_cpu() && !tensor.is_nested() && !tensor._is_zerotensor() &&
        (tensor.layout() == at::kStrided || tensor.is_sparse())) {
      hasher.tensor(tensor);
    }
  } else if (result.isList()) {
    for (const c10::IValue& item : result.toListRef()) {
      hash_result(hasher, item);
    }
  } else if (result.isDouble() || result.isInt()) {
    hasher.integer(result.isInt() ? result.toInt()
                                  : std::bit_cast<std::int64_t>(result.toDouble()));
  }
}

}  // namespace

OperatorObserver::OperatorObserver()
    : handle_(at::addGlobalCallback(
          at::RecordFunctionCallback(
              [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
                if (current_log != nullptr) {
                  current_log->begin(call);
                }
                return nullptr;
              },
              [](const at::RecordFunction& call, at::ObserverContext* /*context*/) {
                if (current_log != nullptr) {
                  current_log->end(call);
                }
              })
              .needsOutputs(true))) {}

OperatorLog::OperatorLog(const std::optional<std::filesystem::path>& file, bool only_in_place)
    : only_in_place_(only_in_place), outer_(current_log) {
  if (file) {
    std::filesystem::create_directories(file->parent_path());
    file_.emplace(*file, O_WRONLY | O_CREAT | O_APPEND);
  }
  current_log = this;
}

OperatorLog::~OperatorLog() { current_log = outer_; }

void OperatorLog::note_collective() {
  if (current_log == nullptr) {
    return;
  }
  if (const std::optional<File>& file = current_log->file_) {
    const std::string line = concat(kCollectiveLine, "\n");
    file->write(std::as_bytes(std::span(line)));
  }
}

void OperatorLog::begin(const at::RecordFunction& call) {
  if (call.scope() == at::RecordScope::BACKWARD_FUNCTION) {
    backward_node_ = concat(" in ", call.name());
  }
  depth_ += is_operator(call) ? 1 : 0;
}

void OperatorLog::end(const at::RecordFunction& call) {
  if (call.scope() == at::RecordScope::BACKWARD_FUNCTION) {
    backward_node_.clear();
  }
  if (!is_operator(call) || --depth_ != 0 || !file_ ||
      (only_in_place_ && !std::string_view(call.name()).ends_with('_'))) {
    return;
  }
  const OperatorLog mute;
  Hasher hasher;
  for (const c10::IValue& result : call.outputs()) {
    hash_result(hasher, result);
  }
  const std::string line = concat(hasher.hex(), " ", call.name(), backward_node_, "\n");
  file_->write(std::as_bytes(std::span(line)));
}

}  // namespace detddp::detail
