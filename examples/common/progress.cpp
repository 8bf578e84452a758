#include "common/progress.h"

#include <fmt/format.h>
#include <unistd.h>

#include <indicators/progress_bar.hpp>
#include <iostream>

namespace examples {

namespace option = indicators::option;

Progress::Progress(std::int64_t epoch, std::int64_t steps, bool visible)
    : title_(fmt::format("epoch {}", epoch + 1)) {
  if (visible && isatty(STDERR_FILENO) != 0) {
    bar_ = std::make_unique<indicators::ProgressBar>(
        option::BarWidth{16}, option::PrefixText{title_ + " "}, option::Stream{std::cerr},
        // One more than will come: a full bar would end its line, and could not be removed.
        option::MaxProgress{steps + 1});
  }
}

Progress::~Progress() { remove_bar(); }

void Progress::add_step(std::int64_t samples, double mean_loss, double accuracy) {
  const auto weight = static_cast<double>(samples);
  ++steps_;
  samples_ += weight;
  loss_ += mean_loss * weight;
  correct_ += accuracy * weight;
  if (bar_ && Clock::now() - drawn_ > std::chrono::milliseconds(100)) {
    drawn_ = Clock::now();
    bar_->set_option(option::PostfixText{figures()});
    bar_->set_progress(steps_);
  }
}

std::string Progress::figures() const {
  const std::chrono::duration<double> elapsed = Clock::now() - start_;
  return fmt::format("loss {:.4f}  accuracy {:.4f}  {:.0f} samples/s", loss_ / samples_,
                     correct_ / samples_, samples_ / elapsed.count());
}

void Progress::remove_bar() {
  if (bar_) {
    bar_.reset();
    std::cerr << "\r\033[K" << std::flush;
  }
}

std::string Progress::finish() {
  remove_bar();
  return title_ + "  " + figures();
}

}  // namespace examples
