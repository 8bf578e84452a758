#include "engine/packed_statistics.h"

#include <ATen/ATen.h>

#include <optional>

#include "device/foreach.h"
#include "support/dense.h"
#include "support/error.h"

namespace detddp::detail {
namespace {

std::optional<StatisticType> statistic_type(at::ScalarType type) {
  switch (type) {
    case at::kFloat:
      return StatisticType::Float32;
    case at::kDouble:
      return StatisticType::Float64;
    case at::kHalf:
      return StatisticType::Float16;
    case at::kBFloat16:
      return StatisticType::BFloat16;
    case at::kLong:
      return StatisticType::Int64;
    default:
      return std::nullopt;
  }
}

// A buffer as the kernels read it. That is nearly always the buffer itself.
struct Statistic {
  Statistic(const at::Tensor& buffer, at::ScalarType wanted)
      : type(statistic_type(wanted).value_or(c10::isFloatingType(wanted) ? StatisticType::Float64
                                                                         : StatisticType::Int64)) {
    const at::ScalarType read = statistic_type(wanted)         ? wanted
                                : type == StatisticType::Int64 ? at::kLong
                                                               : at::kDouble;
    values = buffer.scalar_type() == read && buffer.is_contiguous()
                 ? buffer
                 : buffer.variable_data().to(read).contiguous();
  }

  std::uint64_t count() const { return values.numel(); }

  StatisticType type;
  at::Tensor values;
};

}  // namespace

c10::SmallVector<std::size_t, 3> buffers_of(const RunningStatistics& layer) {
  c10::SmallVector<std::size_t, 3> buffers{layer.mean, layer.variance};
  if (layer.batches) {
    buffers.push_back(*layer.batches);
  }
  return buffers;
}

std::int64_t packed_size(const ParameterSet& originals) {
  std::int64_t size = 0;
  for (const RunningStatistics& layer : originals.statistics()) {
    ++size;
    for (const std::size_t buffer : buffers_of(layer)) {
      size += originals.buffers()[buffer].tensor.numel();
    }
  }
  return size;
}

at::Tensor pack_statistics(const ParameterSet& originals, const ReplicaBuffers& own,
                           std::int64_t samples) {
  const c10::Device device = own[originals.statistics().front().mean].device();
  at::Tensor packed = at::zeros({packed_size(originals)}, at::device(device).dtype(at::kDouble));
  std::vector<Statistic> read;
  std::vector<ChangeTask> changes;
  std::vector<WeighTask> products;
  auto* next = packed.data_ptr<double>();
  for (const RunningStatistics& layer : originals.statistics()) {
    double* weight = next++;
    for (const std::size_t buffer : buffers_of(layer)) {
      if (own[buffer].numel() != own.initial(buffer).numel()) {
        fail("it resized the running statistics \"", originals.buffers()[layer.mean].name,
             "\", which cannot be averaged then; use BatchNormPolicy::Broadcast");
      }
      const at::ScalarType type = own[buffer].scalar_type();
      const auto before = memory_of(read.emplace_back(own.initial(buffer), type).values);
      const Statistic& after = read.emplace_back(own[buffer], type);
      changes.push_back({before.data(), memory_of(after.values).data(), before.size(), weight,
                         static_cast<double>(samples)});
      products.push_back({after.values.const_data_ptr(), weight, next, after.count(), after.type});
      next += after.count();
    }
  }
  run_tasks(device, changes);
  run_tasks(device, products);
  return packed;
}

std::vector<BufferUpdate> unpack_statistics(const ParameterSet& originals,
                                            const at::Tensor& total) {
  std::vector<BufferUpdate> updates;
  std::vector<Statistic> read;
  std::vector<MeanTask> means;
  const auto* next = total.const_data_ptr<double>();
  for (const RunningStatistics& layer : originals.statistics()) {
    const double* weight = next++;
    for (const std::size_t index : buffers_of(layer)) {
      const at::Tensor& buffer = originals.buffers()[index].tensor;
      const Statistic& old = read.emplace_back(buffer, buffer.scalar_type());
      const at::Tensor mean = at::empty(buffer.sizes(), old.values.options());
      means.push_back(
          {next, weight, old.values.const_data_ptr(), mean.data_ptr(), old.count(), old.type});
      updates.push_back({buffer, mean});
      next += old.count();
    }
  }
  run_tasks(total.device(), means);
  return updates;
}

}  // namespace detddp::detail
