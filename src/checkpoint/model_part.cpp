#include "checkpoint/model_part.h"

#include <map>

#include "checkpoint/assign.h"
#include "checkpoint/file_layout.h"
#include "support/error.h"

namespace detddp::detail {
namespace {

// The bits of a parameter's digit in "history".
constexpr int kStepped = 1;
constexpr int kDropsGradient = 2;
constexpr int kKeepsGradient = 4;

void archive_weight(Archive& archive, const std::string& key, const at::Tensor& tensor,
                    bool is_buffer, bool was_resized) {
  if (archive.loading() && !archive.has(key)) {
    archive.refuse(
        concat("has no tensor \"", key, "\"; load it into the model that it was saved from"));
  }
  const at::Tensor stored = archive.serialize(key, tensor);
  const std::string mark = kResizedPrefix + key;
  const bool is_marked = archive.has(mark, was_resized) && archive.serialize(mark, true);
  const bool is_empty_buffer = is_buffer && tensor.numel() == 0;
  if (!stored.defined() || stored.layout() != tensor.layout() ||
      (stored.sizes() != tensor.sizes() && !is_marked && !was_resized && !is_empty_buffer) ||
      (stored.dtype() != tensor.dtype() && !is_empty_buffer)) {
    archive.refuse(concat("has \"", key, "\" as ", stored.scalar_type(), " ", stored.sizes(),
                          ", but the model's is ", tensor.scalar_type(), " ", tensor.sizes(),
                          "; load it into the model that it was saved from",
                          is_buffer ? ", or resize_(0) a buffer that grows" : ""));
  }
  archive.on_commit([tensor, stored] { assign_in_place(tensor, stored); });
}

void archive_streams(Archive& archive, const std::string& key, ReplicatedModule& model) {
  archive.require(key + "/stream", model.name());
  const StreamPosition position{
      archive.serialize(key + "/steps", model.position().steps),
      archive.serialize(key + "/evaluations", model.position().evaluations)};
  const std::int64_t processes = model.runtime().process_group().processes();
  const std::int64_t bound_to =
      archive.serialize(key + "/processes", model.depends_on_processes() ? processes : 0);
  if (bound_to != 0 && bound_to != processes) {
    archive.refuse(
        concat("was trained through DetDDP::forward on ", bound_to,
               " processes, whose number is then part of the recipe; resume on as many"));
  }
  archive.on_commit([&model, position, bound_to] { model.restore(position, bound_to != 0); });
}

void archive_parameter(Archive& archive, const std::string& key, const at::Tensor& parameter,
                       ParameterHistory& history, int bits) {
  at::Tensor gradient;
  if (archive.has(key + "/grad", history.needs_gradient(parameter))) {
    gradient = archive.serialize_placed(key + "/grad", parameter.grad());
  }
  // Only a flag that training has changed, so that a new program may freeze what it likes.
  std::optional<bool> trainable;
  if (archive.has(key + "/trainable", history.is_toggled(parameter))) {
    trainable = archive.serialize(key + "/trainable", parameter.requires_grad());
  }
  archive.on_commit([parameter, &history, bits, gradient, trainable] {
    parameter.mutable_grad() = gradient;
    parameter.set_requires_grad(trainable.value_or(parameter.requires_grad()));
    history = {
        .version = ParameterHistory::version_of(parameter) - ((bits & kStepped) != 0 ? 1 : 0),
        .trainable = parameter.requires_grad(),
        .toggled = trainable.has_value(),
        .drops_gradient = (bits & kDropsGradient) != 0,
        .keeps_gradient = (bits & kKeepsGradient) != 0};
  });
}

void archive_history(Archive& archive, const std::string& key, ReplicatedModule& model) {
  const UniqueTensors& parameters = model.originals()->parameters();
  std::vector<ParameterHistory>& histories = model.history();
  std::string digits;
  bool has_trained = false;
  for (std::size_t index = 0; index < parameters.size(); ++index) {
    const ParameterHistory& history = histories[index];
    has_trained |= history.version.has_value();
    digits +=
        static_cast<char>('0' + (history.is_stepped(parameters[index].tensor) ? kStepped : 0) +
                          (history.drops_gradient ? kDropsGradient : 0) +
                          (history.keeps_gradient ? kKeepsGradient : 0));
  }
  if (!archive.has(key + "/history", has_trained)) {
    if (has_trained) {
      archive.on_commit([&parameters, &histories] {
        for (const NamedTensor& parameter : parameters) {
          parameter.tensor.mutable_grad().reset();
        }
        histories.assign(histories.size(), {});
      });
    }
    return;
  }
  digits = archive.serialize(key + "/history", digits);
  digits.resize(parameters.size(), '0');
  for (std::size_t index = 0; index < parameters.size(); ++index) {
    archive_parameter(archive, key + "/" + parameters[index].name, parameters[index].tensor,
                      histories[index], digits[index] - '0');
  }
}

}  // namespace

std::vector<NamedTensor> archive_weights(Archive& archive, const torch::nn::Module& module,
                                         const std::string& name, const Shapes& first_shapes) {
  std::vector<NamedTensor> parameters;
  std::map<const void*, std::string> first_keys;
  for (const bool is_buffer : {false, true}) {
    for (const auto& named : is_buffer ? module.named_buffers() : module.named_parameters()) {
      const std::string key = name.empty() ? named.key() : name + "." + named.key();
      const auto [first, is_first] = first_keys.emplace(named->unsafeGetTensorImpl(), key);
      if (is_first) {
        const auto shape = first_shapes.find(named->unsafeGetTensorImpl());
        archive_weight(archive, key, named.value(), is_buffer,
                       shape != first_shapes.end() && named->sizes() != shape->second);
      } else if (const std::string tie = concat(kTiePrefix, key); archive.has(tie, true)) {
        archive.require(tie, first->second);
      }
      if (is_first && !is_buffer) {
        parameters.push_back({key, named.value()});
      }
    }
  }
  return parameters;
}

void archive_model(Archive& archive, const std::string& key, ReplicatedModule& model) {
  if (model.accumulation()) {
    fail("it was called inside accumulate, whose gradients it cannot hold; call it between steps");
  }
  archive_streams(archive, key, model);
  archive_history(archive, key, model);
}

}  // namespace detddp::detail
