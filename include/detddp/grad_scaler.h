#pragma once

#include <ATen/core/Tensor.h>
#include <detddp/job.h>
#include <detddp/loss.h>
#include <detddp/state_dict.h>
#include <torch/arg.h>

#include <cstdint>
#include <memory>

namespace torch::optim {
class Optimizer;
}

namespace detddp {

struct GradScalerOptions {
  /// A power of two, so that scaling costs no bit.
  TORCH_ARG(double, init_scale) = 65536;
  /// The scale doubles after this many steps without an overflow, and halves after each with one.
  TORCH_ARG(std::int64_t, growth_interval) = 2000;
};

/// Dynamic loss scaling, which keeps float16 gradients from underflowing. It decides by the summed
/// gradients, so every process skips the same steps, on any layout.
class GradScaler : public Stateful {
 public:
  /// Throws `Error` if an option is out of range.
  explicit GradScaler(const Job& job, const GradScalerOptions& options = {});
  ~GradScaler() override;
  GradScaler(GradScaler&&) noexcept;
  GradScaler& operator=(GradScaler&&) noexcept;

  /// The loss, in at least float32. Its value stays, and the gradient that flows back through it is
  /// multiplied by the scale. Callbacks may call it concurrently.
  at::Tensor scale(const at::Tensor& loss) const;
  Loss scale(Loss loss) const;

  /// Divides the optimizer's gradients by the scale. Returns whether all are finite; if not, skip
  /// its step. Throws `Error` on a second call for one optimizer before `update`.
  [[nodiscard]] bool unscale(torch::optim::Optimizer& optimizer);
  /// Ends the step. Throws `Error` if no `unscale` came before it.
  void update();

  double get_scale() const;
  std::int64_t skipped_steps() const;

  void state_dict(StateDict& state) override;

 private:
  friend class Checkpoint;
  const std::string& name() const;

  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace detddp
