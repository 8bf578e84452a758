#pragma once

// A steady step's reports. They join the step's last NCCL group, and no host waits for them.
//
// Each process sends every other a row of fixed size, which describes itself: its call, some bytes
// of its weights, whether the step had the agreed form, and its loss, metrics and outputs. The
// rows come down to the host, where the watchdog compares them, and the totals are taken when they
// are asked for. Changed buffers travel beside the rows, and are combined on the GPU.

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "distributed/dist_context.h"
#include "engine/step_form.h"
#include "engine/totals.h"

namespace detddp::detail {

class NcclReports {
 public:
  /// What this process has to tell of a step.
  struct Own {
    CollectiveFingerprint call;
    std::vector<std::span<const std::byte>> weight_spots;
    /// `ReducerSet::missing`.
    std::string missing;
  };

  /// For a step in lockstep: the form in which these reports could have travelled, which has this
  /// process's state alone. Nothing if there is none.
  static std::optional<StepForm> form_of(std::vector<StepReport>& reports);

  /// Packs the workers' reports, on the current stream. `what` names the call.
  NcclReports(DistContext& dist, const StepForm& form, std::vector<StepReport>& reports,
              const Own& own, const char* what);

  /// Whether they had the agreed form. If not, only that fact travels.
  bool fit() const { return fit_; }
  Transfers transfers() const;
  /// Once the current stream may use what those bring. The watchdog then throws unless the
  /// processes made the same call with the same weights, and all or none had the agreed form.
  void start_download();

  /// The changed buffers of all processes.
  StepReport state() const;

  // These wait for the GPU, or return what will.
  void wait() const;
  std::vector<std::string> missing() const;
  Lazy<Totals> totals(std::int64_t samples) const;

 private:
  struct Download;

  DistContext* dist_;
  const StepForm* form_;
  const char* what_;
  std::optional<ReplicaFailure> failure_;
  bool fit_ = false;
  /// By process, on the first GPU.
  at::Tensor rows_;
  std::vector<at::Tensor> states_;
  std::shared_ptr<Download> download_;
};

}  // namespace detddp::detail
