#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>

namespace indicators {
class ProgressBar;
}

namespace examples {

/// One epoch's running loss, accuracy and speed, shown as a bar if standard error is a terminal.
class Progress {
 public:
  Progress(std::int64_t epoch, std::int64_t steps, bool visible);
  ~Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  void add_step(std::int64_t samples, double mean_loss, double accuracy);

  /// Removes the bar, and returns the epoch's figures as one line.
  std::string finish();

 private:
  using Clock = std::chrono::steady_clock;

  std::string figures() const;
  void remove_bar();

  std::string title_;
  std::unique_ptr<indicators::ProgressBar> bar_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point drawn_;
  std::size_t steps_ = 0;
  double samples_ = 0;
  double loss_ = 0;
  double correct_ = 0;
};

}  // namespace examples
