#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace detddp::detail {

/// What all processes must know beforehand, if a step's reports are to travel over NCCL.
struct StepForm {
  /// The buffers that one process's replicas change.
  struct State {
    /// Their names and shapes, as a message whose values travel apart.
    std::string message;
    std::int64_t bytes = 0;

    bool operator==(const State&) const = default;
  };

  /// The room that each process has for its loss, metrics and outputs, whatever they are.
  std::int64_t report_bytes = 0;
  /// By process.
  std::vector<State> states;
};

/// Decides when one kind of step has become steady. Every process shows it the same steps.
class SteadyState {
 public:
  /// Null unless the next step is steady.
  const StepForm* form() const { return form_ && streak_ >= needed_ ? &*form_ : nullptr; }

  /// After a step on which the hosts agreed. It has no form if it could not have been steady.
  void observe(std::optional<StepForm> form) {
    const bool repeats = form && form_ && form->states == form_->states;
    if (repeats) {
      form->report_bytes = std::max(form->report_bytes, form_->report_bytes);
    } else if (form_ || !form) {
      // A form that depends on the data must not pass for steady by chance.
      needed_ = std::min(needed_ * 16, kLongestStreak);
    }
    streak_ = repeats ? streak_ + 1 : 1;
    form_ = std::move(form);
  }

 private:
  static constexpr std::int64_t kLongestStreak = std::int64_t{1} << 40;

  std::optional<StepForm> form_;
  std::int64_t streak_ = 0;
  std::int64_t needed_ = 2;
};

}  // namespace detddp::detail
