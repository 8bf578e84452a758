#include <c10/core/DeviceGuard.h>
#include <detddp/job.h>
#include <detddp/random_scope.h>

#include <atomic>
#include <exception>
#include <iostream>

#include "device/accelerator.h"
#include "distributed/descriptors.h"
#include "ops/decompositions.h"
#include "ops/random/routing.h"
#include "ops/rejected_ops.h"
#include "runtime/runtime.h"
#include "runtime/tensor_cache.h"
#include "runtime/thread_modes.h"
#include "runtime/torch_settings.h"
#include "support/error.h"

namespace detddp {
namespace {

std::atomic<bool> a_job_lives = false;

}  // namespace

std::int64_t available_gpus() {
  return detail::accelerator() != nullptr ? detail::accelerator()->count() : 0;
}

// What a job changes in its thread and process.
struct Job::Session {
  explicit Session(detail::Runtime& job)
      : settings(job.options(), job.diagnostics().trace() != nullptr &&
                                    job.diagnostics().trace()->logs_operators()),
        cache(job.options().cache_bytes()),
        pin(job.options().intra_op_threads()),
        main_stream(job.rng().main()) {
    if (!job.dist().device().is_cpu()) {
      // In this order, so that a decomposition is tried before a rejection.
      detail::install_rejection_messages();
      detail::install_decompositions();
      device.reset_device(job.dist().device());
      // The backward pass of DetDDP::forward must run on this thread, not on the GPU's own.
      c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
    }
  }
  ~Session() {
    c10::AutogradState::get_tls_state().set_multithreading_enabled(outer_multithreading);
  }
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;

  detail::TorchSettings settings;
  detail::TensorCache cache;
  detail::IntraOpPin pin;
  RandomScope main_stream;
  c10::OptionalDeviceGuard device;
  bool outer_multithreading = c10::AutogradState::get_tls_state().get_multithreading_enabled();
  int outer_exceptions = std::uncaught_exceptions();
};

Job::Job(const JobOptions& options) {
  if (a_job_lives.exchange(true)) {
    detail::fail(
        "Job: this process already has one, and LibTorch's settings are process-wide; let it end "
        "first");
  }
  detail::fill_standard_streams();
  try {
    state_ = std::make_shared<detail::Runtime>(options);
    session_ = std::make_unique<Session>(*state_);
  } catch (...) {
    state_.reset();
    a_job_lives = false;
    throw;
  }
  detail::watch_global_draws([state = state_](const std::string& op) {
    state->diagnostics().notify(
        "global generator",
        op + " drew from LibTorch's global generator, which the seed does not control; if a stock "
             "loader's worker did, use detddp::make_data_loader, and in a thread of your own, open "
             "a RandomScope on job.generator(name)");
  });
}

Job::~Job() {
  try {
    state_->dist().finish_transfers();
  } catch (const std::exception& error) {
    std::cerr << "detddp: " << error.what() << '\n';
  }
  try {
    const bool unwinding = std::uncaught_exceptions() > session_->outer_exceptions;
    detail::watch_global_draws({});
    state_->end(detail::concat("process ", process(),
                               unwinding ? " threw an exception and left the job; see its output"
                                         : " ended its Job early; all must take the same steps"));
    state_->diagnostics().report_hazards();
    if (!unwinding) {
      state_->diagnostics().report_unused_slice();
    }
  } catch (const std::exception& error) {
    std::cerr << "detddp: " << error.what() << '\n';
  }
  session_.reset();
  a_job_lives = false;
}

const JobOptions& Job::options() const { return state_->options(); }
const std::vector<c10::Device>& Job::devices() const { return state_->dist().devices(); }
std::int64_t Job::process() const { return state_->process_group().process(); }
std::int64_t Job::processes() const { return state_->process_group().processes(); }
Range Job::local_ranks() const { return state_->dist().ranks(); }
std::int64_t Job::threads() const { return state_->workers().concurrency(); }

Generator Job::generator(std::string_view name, std::uint64_t epoch) const {
  return state_->rng().generator(detail::concat("user/", name), 0, epoch);
}

}  // namespace detddp
