#include <detddp/stop_signal.h>

#include <atomic>
#include <csignal>

#include "runtime/runtime.h"
#include "support/wire.h"

namespace detddp {
namespace {

std::atomic<int> last_signal = 0;

void remember(int signal) { last_signal = signal; }

using Action = struct sigaction;

Action catch_signal(int signal, unsigned flags) {
  Action action{};
  action.sa_handler = remember;
  action.sa_flags = static_cast<int>(flags | SA_RESTART);
  Action outer{};
  sigaction(signal, &action, &outer);
  return outer;
}

}  // namespace

struct StopSignal::State {
  std::shared_ptr<detail::Runtime> job;
  // Not once only: a scheduler and a launcher may each send SIGTERM.
  Action outer_terminate = catch_signal(SIGTERM, 0);
  Action outer_interrupt = catch_signal(SIGINT, SA_RESETHAND);
};

StopSignal::StopSignal(const Job& job)
    : state_(std::make_unique<State>(detail::Runtime::of(job))) {}

StopSignal::~StopSignal() {
  sigaction(SIGTERM, &state_->outer_terminate, nullptr);
  sigaction(SIGINT, &state_->outer_interrupt, nullptr);
  last_signal = 0;
}

int StopSignal::received() const {
  detail::Runtime& job = *state_->job;
  job.check_caller("StopSignal::received");
  for (const std::string& message :
       job.process_group().all_gather(job.fingerprint("StopSignal::received"),
                                      detail::WireWriter().integer(last_signal).bytes())) {
    if (const std::int64_t signal = detail::WireReader(message).integer(); signal != 0) {
      return static_cast<int>(signal);
    }
  }
  return 0;
}

}  // namespace detddp
