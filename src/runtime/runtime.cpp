#include "runtime/runtime.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>

#include "device/streams.h"
#include "ops/portable/pins.h"
#include "runtime/devices.h"
#include "runtime/startup.h"
#include "runtime/thread_modes.h"
#include "support/error.h"
#include "support/variables.h"
#include "trace/environment.h"

namespace detddp::detail {
namespace {

std::uint64_t global_seed() { return at::detail::getDefaultCPUGenerator().current_seed(); }

bool has_drawn_globally() {
  const at::mt19937_data_pod state =
      at::detail::getDefaultCPUGenerator().get<at::CPUGeneratorImpl>()->engine().data();
  return state.next_ != 0;
}

}  // namespace

Runtime::Runtime(const JobOptions& options)
    : options_(checked_options(options)),
      portable_(options_.level() == Level::Portable
                    ? std::make_unique<PortableMode>(options_.allowed_ops())
                    : nullptr),
      dist_(join_job(options_)),
      uploads_(devices()),
      threads_(!device().is_cpu() ? std::ssize(devices())
                                  : std::clamp<std::int64_t>(options_.threads().value_or(
                                                                 share_of_cores(process_group()) /
                                                                 options_.intra_op_threads()),
                                                             1, ranks().size())),
      main_generator_(generator("main")),
      notices_(options_.on_notice()),
      stop_after_(
          integer_variable("DETDDP_STOP_AFTER", 0, std::numeric_limits<std::int64_t>::max())),
      global_seed_(global_seed()),
      failed_allocations_(failed_allocations(devices())),
      drew_before_job_(has_drawn_globally()) {
  if (syncs_batchnorm()) {
    check_thread_for_each_replica("Job: under Sync");
  }
  if (const auto& folder = options_.trace()) {
    static std::int64_t traced_jobs = 0;
    const Fields layout = {{"job", concat(++traced_jobs)},
                           {"processes", concat(process_group().processes())},
                           {"threads", concat(threads_)},
                           {"bucket bytes", concat(options_.bucket_bytes())},
                           {"OMP_NUM_THREADS", variable("OMP_NUM_THREADS").value_or("unset")}};
    trace_ =
        std::make_unique<Trace>(*folder, process_group().process() == 0, recipe_fields(options_),
                                environment_fields(Level::Standard, device()), layout);
  }
  if (!portable_ && kernel_choice_is_pinned()) {
    notify("pinned",
           "Job: an earlier one at level Portable pinned LibTorch's kernels, so this one is slower "
           "and has other bits than in a fresh process; give each level its own process");
  }
}

void Runtime::run_on_threads(std::int64_t count, ThreadPool::Task task) {
  std::optional<ThreadModes> modes;
  if (count > 1) {
    modes.emplace(options_.intra_op_threads());
  }
  std::vector<c10::Stream> streams;
  if (!device().is_cpu()) {
    std::ranges::transform(devices(), std::back_inserter(streams), current_stream);
  }
  pool_.run(count, [&](std::int64_t index) {
    if (index > 0 && modes) {
      const ThreadModes::Guard lent(*modes);
      // A new thread is on GPU 0, and would open a context there.
      const c10::DeviceGuard on_own_device(device());
      const c10::MultiStreamGuard on_callers_streams(streams);
      task(index);
    } else {
      const KeptModes kept(options_.intra_op_threads());
      task(index);
    }
  });
}

void Runtime::notify(const std::string& topic, const std::string& message) {
  if (notices_.report(topic, message) && trace_) {
    trace_->add_notice(message);
  }
}

void Runtime::report_unused_slice() {
  if (std::exchange(slice_unused, false)) {
    notify("drop_last",
           "a stock loader's pass ended before its first batch was used; with several processes, "
           "its drop_last drops every batch, so use Tail::Drop in its place");
  }
}

Generator Runtime::generator(std::string_view lane_name, std::int64_t rank,
                             std::uint64_t epoch) const {
  return Generator({options_.seed(), static_cast<std::uint64_t>(rank), lane(lane_name), epoch});
}

std::shared_ptr<Member> Runtime::enrol(const std::string& kind,
                                       const std::optional<std::string>& wanted) {
  std::erase_if(members_, [](const auto& entry) { return entry.second.expired(); });
  auto member = std::make_shared<Member>(wanted ? *wanted : std::to_string(unnamed_[kind]++));
  if (!members_.emplace(std::pair(kind, member->name), member).second) {
    fail("the job already has a ", kind, " named \"", member->name,
         "\", and two would draw the same random numbers; give each its own name");
  }
  return member;
}

std::set<std::pair<std::string, std::string>> Runtime::moved_members() const {
  std::set<std::pair<std::string, std::string>> moved;
  for (const auto& [key, entry] : members_) {
    if (const auto member = entry.lock(); member && member->has_moved) {
      moved.insert(key);
    }
  }
  return moved;
}

std::shared_ptr<Member> Runtime::member(const std::string& kind, const std::string& name) const {
  const auto found = members_.find({kind, name});
  return found != members_.end() ? found->second.lock() : nullptr;
}

void Runtime::check_caller(std::string_view who) {
  if (ended_) {
    fail(who, ": its Job has ended; make the Job first, so that it ends last");
  }
  if (busy_) {
    fail(who, " was called while replicas run; inside a callback, use replica->forward(...), and ",
         "replica.local(other) for a second model");
  }
  if (std::this_thread::get_id() != thread_) {
    fail(who, " was called on another thread than the one that made the Job; call it there");
  }
  if (at::get_num_threads() != options_.intra_op_threads()) {
    fail(who, ": the intra-op threads were changed to ", at::get_num_threads(),
         ", which changes the bits; set JobOptions::intra_op_threads in place of set_num_threads");
  }
  if (portable_) {
    PortableMode::check_settings(who);
  }
  report_hazards();
}

void Runtime::check_thread_for_each_replica(std::string_view when) const {
  const std::int64_t most_local = dist_.topology().ranks(0).size();
  if (most_local > JobOptions::kMaxThreads) {
    fail(when, " each replica needs a thread, and a process may have ", JobOptions::kMaxThreads,
         ", not ", most_local, "; use more processes or fewer replicas");
  }
}

void Runtime::report_hazards() {
  if (global_seed() != global_seed_) {
    global_seed_ = global_seed();
    notify("manual_seed",
           "torch::manual_seed was called while a Job lives, and has no effect on its "
           "random streams; pass the seed to JobOptions");
  }
  if (const std::int64_t failures = failed_allocations(devices());
      std::exchange(failed_allocations_, failures) < failures) {
    notify(
        "out of memory",
        "a GPU ran out of memory and the run went on; if that was for a workspace, cuDNN has "
        "silently taken another algorithm, with other bits; use more replicas or a smaller batch, "
        "or set CUDNN_CONV_WSCAP_DBG alike for every run, to cap workspaces in MiB");
  }
}

void Runtime::end(const std::string& reason) {
  ended_ = true;
  portable_.reset();
  if (trace_) {
    trace_->between_calls.reset();
  }
  dist_.close(reason);
}

}  // namespace detddp::detail
