#pragma once

#include <detddp/data_loader.h>
#include <detddp/ddp_base.h>
#include <detddp/generator.h>
#include <detddp/job.h>
#include <detddp/weights.h>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>

namespace torch::optim {
class Optimizer;
}

namespace detddp {

/// Saves and restores everything that a run needs to go on with the same bits, on any layout.
///
/// Add the parts once; they must outlive this object. The recipe and the main random stream are
/// always included. Two parts of one kind need different names. Every process calls `save` and
/// `load`, between steps. Only process 0 touches the file, and if it fails, all throw `Error`.
class Checkpoint {
 public:
  explicit Checkpoint(const Job& job);
  ~Checkpoint();
  Checkpoint(Checkpoint&&) noexcept;
  Checkpoint& operator=(Checkpoint&&) noexcept;

  /// Weights and buffers, under their own names or behind "name.", and the replicas' streams.
  Checkpoint& add(DetDDPBase& ddp, const std::string& name = "");
  /// A module that is not wrapped, such as an average of the weights.
  Checkpoint& add(torch::nn::Module& module, const std::string& name);
  /// The options and state of any of LibTorch's optimizers.
  Checkpoint& add(torch::optim::Optimizer& optimizer, const std::string& name = "");

  /// The position after the last batch that the loader handed out.
  template <typename Shard>
  Checkpoint& add(DataLoader<Shard>& loader, const std::string& name = "") {
    return add_loader(loader.core_, name);
  }
  /// The same for a stock loader, `*torch::data::make_data_loader(dataset, sampler, ...)`.
  template <typename StockLoader>
    requires requires(const StockLoader& loader) { loader.options().max_jobs; }
  Checkpoint& add(DetSampler& sampler, const StockLoader& loader, const std::string& name = "") {
    return add_sampler(sampler, loader.options().workers > 0 ? loader.options().max_jobs : 0, name);
  }

  /// Values of your own, which should be the same in every process.
  Checkpoint& add(std::int64_t& value, const std::string& name);
  Checkpoint& add(double& value, const std::string& name);
  Checkpoint& add(std::string& value, const std::string& name);
  Checkpoint& add(Generator& value, const std::string& name);
  /// A tensor is restored in place if it has the saved dtype and shape, and replaced otherwise.
  Checkpoint& add(at::Tensor& value, const std::string& name);

  /// A fact of your own recipe, such as the data's digest. `load` refuses a file with another.
  Checkpoint& require(const std::string& name, const std::string& value);

  /// Replaces the file at once, and syncs it. Whatever happens, the old or the new one is whole.
  void save(const std::filesystem::path& file) const;

  /// Throws `Error`, and changes nothing, unless the file is whole, has this recipe, and holds
  /// exactly these parts.
  void load(const std::filesystem::path& file);

  /// Loads the file if it exists, and returns whether it did.
  bool resume(const std::filesystem::path& file);

 private:
  Checkpoint& add_loader(const std::shared_ptr<detail::LoaderCore>& loader,
                         const std::string& name);
  Checkpoint& add_sampler(const DetSampler& sampler, std::size_t prefetch, const std::string& name);

  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace detddp
