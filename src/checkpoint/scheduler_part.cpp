#include "checkpoint/scheduler_part.h"

namespace detddp::detail {
namespace {

using Plateau = torch::optim::ReduceLROnPlateauScheduler;

struct StepCount : torch::optim::LRScheduler {
  static unsigned& of(LRScheduler& scheduler) { return scheduler.*&StepCount::step_count_; }
};

void add_private_members(StateDict& state, Plateau& scheduler);

// An explicit instantiation may name private members.
template <auto kBest, auto kBadEpochs, auto kCooldown, auto kEpoch>
struct PlateauAccess {
  friend void add_private_members(StateDict& state, Plateau& scheduler) {
    state.add(scheduler.*kBest, "best")
        .add(scheduler.*kBadEpochs, "num_bad_epochs")
        .add(scheduler.*kCooldown, "cooldown_counter")
        .add(scheduler.*kEpoch, "last_epoch");
  }
};
template struct PlateauAccess<&Plateau::best, &Plateau::num_bad_epochs, &Plateau::cooldown_counter,
                              &Plateau::last_epoch>;

}  // namespace

void add_scheduler(StateDict& state, torch::optim::LRScheduler& scheduler) {
  state.add(StepCount::of(scheduler), "step_count");
}

void add_scheduler(StateDict& state, Plateau& scheduler) { add_private_members(state, scheduler); }

}  // namespace detddp::detail
