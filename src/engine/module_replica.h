#pragma once

#include <c10/util/flat_hash_map.h>

#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "engine/device_parameters.h"

namespace detddp::detail {

/// The module that one thread computes with: parameters that are leaves of their own over its
/// mirror's memory, and private buffers. Parts go by the master's indices.
class ModuleReplica {
 public:
  /// `parts` match the master's, name by name. They may be the master's own.
  ModuleReplica(const Master& master, const DeviceParameters& mirror, const ModuleParts& parts);
  ModuleReplica(const ModuleReplica&) = delete;
  ModuleReplica& operator=(const ModuleReplica&) = delete;
  ~ModuleReplica() = default;

  torch::nn::Module& root() const { return *modules_.front(); }
  const DeviceParameters& mirror() const { return *mirror_; }
  bool is_master() const { return is_master_; }

  /// More than one if the master ties what this copy does not.
  Tensors& leaves(std::size_t parameter) { return leaves_[parameter]; }
  std::optional<std::size_t> parameter_of(const at::Tensor& leaf) const;
  const at::Tensor& buffer(std::size_t index) const { return buffers_[index].front(); }

  void follow_parameters(const Master& master);
  std::vector<bool> modes() const;
  void set_modes(const std::vector<bool>& training);

  /// Gives each buffer the value in `values`, in memory that nothing else refers to.
  void reset_buffers(std::span<const at::Tensor> values);
  /// The buffers' memory and version counters, which a graph that outlives its turn has saved.
  Tensors lend_buffers();
  void restore_buffers(std::span<const at::Tensor> lent);

  /// If set, it is called during backward when a parameter's only leaf has its gradient.
  std::function<void(std::size_t parameter)> on_gradient;

 private:
  void bind_buffer(std::size_t index, const at::Tensor& data);

  const DeviceParameters* mirror_;
  bool is_master_;
  std::vector<ModulePtr> modules_;
  std::vector<Tensors> leaves_;
  std::vector<Tensors> buffers_;
  ska::flat_hash_map<const void*, std::size_t> parameter_of_;
  bool buffers_lent_ = true;
};

}  // namespace detddp::detail
