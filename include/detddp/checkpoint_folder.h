#pragma once

#include <detddp/checkpoint.h>
#include <torch/arg.h>

#include <cstdint>
#include <filesystem>
#include <optional>

namespace detddp {

struct CheckpointFolderOptions {
  /// How many of the newest checkpoints stay. By default all do.
  TORCH_ARG(std::optional<std::int64_t>, keep_last);
  /// How many of the best stay besides.
  TORCH_ARG(std::int64_t, keep_best) = 1;
  /// Whether a larger metric is the better one, as for accuracy and unlike for a loss.
  TORCH_ARG(bool, greater_is_better) = false;
};

/// One run's checkpoints, as `step-00001000.safetensors` and so on. Each holds its own metric, so
/// there is no list that a kill could put out of step. Other files are left alone.
///
/// Every process makes the same calls, and only process 0 touches the folder.
class CheckpointFolder {
 public:
  /// `checkpoint` must outlive it. Throws `Error` if the folder cannot be written.
  CheckpointFolder(Checkpoint& checkpoint, std::filesystem::path folder,
                   const CheckpointFolderOptions& options = {});

  /// Loads the latest checkpoint, if there is one, and returns whether it did.
  bool resume();

  /// Saves, and only then deletes those that are neither among the last nor the best. Returns the
  /// file. Saving a step again without a metric keeps the one it had.
  ///
  /// Throws `Error` if the folder has a later step, or checkpoints that this run did not resume
  /// from.
  std::filesystem::path save(std::int64_t step, std::optional<double> metric = std::nullopt);

  std::optional<std::filesystem::path> latest() const;
  /// Of equal metrics, the earliest. One that is NaN counts as none.
  std::optional<std::filesystem::path> best() const;

 private:
  Checkpoint* checkpoint_;
  std::filesystem::path folder_;
  CheckpointFolderOptions options_;
  /// Whether what the folder holds is this run's past.
  bool is_own_ = false;
};

}  // namespace detddp
