#include "trace/write_journal.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <ranges>

#include "support/dense.h"
#include "trace/operator_log.h"

namespace detddp::detail {
namespace {

struct WrittenArguments {
  std::vector<std::size_t> always;
  /// No schema says that these are written. They are if the argument `training` is true or absent.
  std::vector<std::size_t> statistics;
  std::optional<std::size_t> training;
};

WrittenArguments read_schema(const c10::OperatorName& name) {
  WrittenArguments written;
  const auto op = c10::Dispatcher::singleton().findSchema(name);
  if (!op || op->hasTag(at::Tag::inplace_view) || name.name == "aten::record_stream") {
    return written;
  }
  for (std::size_t index = 0; const c10::Argument& argument : op->schema().arguments()) {
    if (argument.name() == "training" || argument.name() == "use_input_stats") {
      written.training = index;
    } else if (argument.name() == "running_mean" || argument.name() == "running_var") {
      if (name.name.find("backward") == std::string::npos) {
        written.statistics.push_back(index);
      }
    } else if (argument.alias_info() != nullptr && argument.alias_info()->isWrite()) {
      written.always.push_back(index);
    }
    ++index;
  }
  return written;
}

// Undefined if the memory has been freed or moved.
at::Tensor bytes_at(const WriteJournal::Write& write) {
  const auto storage = write.storage.lock();
  if (!storage) {
    return {};
  }
  const auto* start = static_cast<const std::byte*>(storage->data());
  if (std::less()(write.memory.data(), start) ||
      std::less()(start + storage->nbytes(), write.memory.data() + write.memory.size())) {
    return {};
  }
  return at::for_blob(const_cast<std::byte*>(write.memory.data()), {std::ssize(write.memory)})
      .options(at::device(storage->device()).dtype(at::kByte))
      .target_device(storage->device())
      .make_tensor();
}

}  // namespace

bool WriteJournal::see(const at::Tensor& tensor, bool is_result) {
  const c10::Storage& storage = tensor.storage();
  return seen_
      .try_emplace(storage.unsafeGetStorageImpl(), Seen{storage.getWeakStorageImpl(), is_result})
      .first->second.is_new;
}

void WriteJournal::add(const at::Tensor& tensor, const char* by, bool is_statistic) {
  if (see(tensor, /*is_result=*/false) || tensor.numel() == 0) {
    return;
  }
  Write write{tensor.storage().getWeakStorageImpl(), memory_of(tensor), by, is_statistic, {}};
  if (std::ranges::none_of(writes_, [&](const Write& other) {
        return other.storage == write.storage && other.memory.data() == write.memory.data() &&
               other.memory.size() >= write.memory.size();
      })) {
    write.earlier = can_undo_ ? bytes_at(write).clone() : at::Tensor();
    writes_.push_back(std::move(write));
  }
}

void WriteJournal::before(const at::RecordFunction& call) {
  const auto inputs = call.inputs();
  for (const c10::IValue& input : inputs) {
    for_each_tensor(input, [&](const at::Tensor& tensor) { see(tensor, /*is_result=*/false); });
  }
  thread_local std::unordered_map<c10::OperatorName, WrittenArguments> schemas;
  const auto [entry, added] =
      schemas.try_emplace(call.operator_name().value_or(c10::OperatorName("", "")));
  if (added) {
    entry->second = read_schema(entry->first);
  }
  const WrittenArguments& written = entry->second;
  const auto add_all = [&](const std::vector<std::size_t>& indices, bool is_statistic) {
    for (const std::size_t index : indices) {
      for_each_tensor(inputs.at(index),
                      [&](const at::Tensor& tensor) { add(tensor, call.name(), is_statistic); });
    }
  };
  add_all(written.always, false);
  if (!written.statistics.empty() && (!written.training || inputs.at(*written.training).toBool())) {
    add_all(written.statistics, true);
  }
}

void WriteJournal::after(const at::RecordFunction& call, bool /*is_outermost*/) {
  for (const c10::IValue& output : call.outputs()) {
    for_each_tensor(output, [&](const at::Tensor& tensor) { see(tensor, /*is_result=*/true); });
  }
}

std::vector<WriteJournal::Write> WriteJournal::writes() const {
  std::vector<Write> lasting;
  std::ranges::copy_if(writes_, std::back_inserter(lasting),
                       [](const Write& write) { return !write.storage.expired(); });
  return lasting;
}

// Last first, so that where writes overlap the earliest bytes remain.
void WriteJournal::undo(c10::function_ref<bool(const Write&)> is_chosen) const {
  const Scope paused(nullptr);
  const OperatorLog mute;
  for (const Write& write : std::views::reverse(writes_)) {
    if (const at::Tensor bytes = bytes_at(write); bytes.defined() && is_chosen(write)) {
      bytes.copy_(write.earlier);
    }
  }
}

WriteJournal WriteJournal::present() const {
  const Scope paused(nullptr);
  const OperatorLog mute;
  WriteJournal now;
  for (Write write : writes_) {
    if (const at::Tensor bytes = bytes_at(write); bytes.defined()) {
      write.earlier = bytes.clone();
      now.writes_.push_back(std::move(write));
    }
  }
  return now;
}

}  // namespace detddp::detail
