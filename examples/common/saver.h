#pragma once

#include <detddp/detddp.h>
#include <fmt/format.h>

#include <optional>
#include <string>

#include "common/trainer_flags.h"

namespace examples {

/// Keeps the file that --checkpoint names. Without that flag it does nothing.
class Saver {
 public:
  /// Resumes from the file if it exists.
  Saver(const detddp::Job& job, const TrainerFlags& flags, detddp::Checkpoint checkpoint)
      : flags_(&flags), checkpoint_(std::move(checkpoint)) {
    if (!flags.checkpoint) {
      return;
    }
    stop_.emplace(job);
    checkpoint_.check_writable(*flags.checkpoint);
    if (checkpoint_.resume(*flags.checkpoint)) {
      say(job, "resumed from " + *flags.checkpoint);
    } else {
      save();  // Finds a full disk before any work is done.
    }
  }

  void save() const {
    if (flags_->checkpoint) {
      checkpoint_.save(*flags_->checkpoint);
    }
  }

  /// Saves if it is time to. After SIGTERM or SIGINT, saves and throws `Stopped`.
  void after_step(std::int64_t step) const {
    const int signal = stop_ ? stop_->received() : 0;
    if (signal != 0 || (flags_->checkpoint_every && step % *flags_->checkpoint_every == 0)) {
      save();
    }
    if (signal != 0) {
      throw Stopped(
          fmt::format("stopped by a signal, and saved step {}; the same command resumes", step),
          signal);
    }
  }

 private:
  const TrainerFlags* flags_;
  detddp::Checkpoint checkpoint_;
  std::optional<detddp::StopSignal> stop_;
};

}  // namespace examples
