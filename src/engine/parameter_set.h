#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "engine/module_adapter.h"
#include "support/fields.h"

namespace detddp::detail {

/// A list of tensors in which a tied one appears once, under its first name.
struct UniqueTensors {
  explicit UniqueTensors(const std::vector<NamedTensor>& all);

  std::size_t size() const { return tensors.size(); }
  const NamedTensor& operator[](std::size_t index) const { return tensors[index]; }
  auto begin() const { return tensors.begin(); }
  auto end() const { return tensors.end(); }

  std::vector<NamedTensor> tensors;
  /// By position in the full list.
  std::vector<std::size_t> index_of;
};

/// The buffers of one normalisation layer, as indices into `ParameterSet::buffers`.
struct RunningStatistics {
  std::size_t mean;
  std::size_t variance;
  std::optional<std::size_t> batches;
};

/// By tensor.
using Shapes = std::map<const void*, std::vector<std::int64_t>>;

/// The wrapped module's own parameters and buffers, which hold the weights and get the gradients.
/// The rest of the engine refers to them by their indices here.
class ParameterSet {
 public:
  /// Throws `Error` unless all are dense leaves on `device`.
  ParameterSet(const ModuleAdapter& module, c10::Device device);

  c10::Device device() const { return device_; }
  const UniqueTensors& parameters() const { return parameters_; }
  const UniqueTensors& buffers() const { return buffers_; }
  const std::vector<RunningStatistics>& statistics() const { return statistics_; }
  /// Of the buffers, when the module was wrapped.
  const Shapes& first_shapes() const { return first_shapes_; }
  bool has_sparse_gradient(std::size_t parameter) const { return sparse_[parameter]; }

  /// Each tensor's dtype, shape and strides.
  Fields fields() const;

  /// A hash of a few bytes of every tensor. Successive steps cover all of them. On a GPU, where the
  /// host must wait for the bytes, most steps give 0.
  std::uint64_t spot_check(std::uint64_t step) const;
  /// For a steady step, whose check must cost next to nothing: the memory of at most `kSpots` spots
  /// of `kSpotBytes`, in tensors that take turns.
  std::vector<std::span<const std::byte>> spots(std::uint64_t step) const;
  static constexpr std::size_t kSpots = 16;
  static constexpr std::size_t kSpotBytes = 32;

  /// Throws `Error` if a tensor has been moved to another device.
  void check_devices() const;

 private:
  c10::Device device_;
  UniqueTensors parameters_;
  UniqueTensors buffers_;
  std::vector<RunningStatistics> statistics_;
  std::vector<bool> sparse_;
  Shapes first_shapes_;
};

}  // namespace detddp::detail
