#pragma once

#include <detddp/job.h>

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <thread>

#include "distributed/dist_context.h"
#include "distributed/process_group.h"
#include "ops/portable/portable_mode.h"
#include "runtime/notices.h"
#include "runtime/uploads.h"
#include "support/thread_pool.h"
#include "trace/trace.h"

namespace detddp::detail {

/// A model's or loader's hold on its name, which keys its random streams.
struct Member {
  std::string name;
  std::weak_ptr<void> owner;
  /// Whether it has a position that a checkpoint would need.
  bool has_moved = false;
};

/// What a job's models and loaders share. They keep it alive, and fail to run once it has ended.
class Runtime {
 public:
  explicit Runtime(const JobOptions& options);

  static const std::shared_ptr<Runtime>& of(const Job& job) { return job.state_; }

  const JobOptions& options() const { return options_; }
  c10::Device device() const { return dist_.device(); }
  const std::vector<c10::Device>& devices() const { return dist_.devices(); }
  c10::Device device_of(std::int64_t rank) const { return dist_.device_of(rank); }
  const Uploads& uploads() const { return uploads_; }
  Range ranks() const { return dist_.ranks(); }
  std::int64_t threads() const { return threads_; }
  bool syncs_batchnorm() const { return options_.batchnorm() == BatchNormPolicy::Sync; }

  ProcessGroup& process_group() { return dist_.process_group(); }
  DistContext& dist() { return dist_; }
  /// `ThreadPool::run` on the job's threads, each in the caller's modes and on its streams.
  void run_on_threads(std::int64_t count, ThreadPool::Task task);
  /// Tells the user and the trace, once for each topic. Thread-safe.
  void notify(const std::string& topic, const std::string& message);
  /// Null unless the job is traced.
  Trace* trace() const { return trace_.get(); }
  /// The steps after which DETDDP_STOP_AFTER ends the process.
  std::optional<std::int64_t> stop_after() const { return stop_after_; }
  Generator& main_generator() { return main_generator_; }
  /// Held by a replica while it uses a module that has no copies.
  std::mutex& shared_module_mutex() { return shared_module_mutex_; }

  Generator generator(std::string_view lane_name, std::int64_t rank = 0,
                      std::uint64_t epoch = 0) const;

  CollectiveFingerprint call(std::string what) const {
    return {std::move(what), main_generator_.draws()};
  }

  /// Without a `wanted` name, a member is named by its number among the unnamed of its `kind`.
  std::shared_ptr<Member> enrol(const std::string& kind, const std::optional<std::string>& wanted);
  /// The kinds and names of the living members that have moved.
  std::set<std::pair<std::string, std::string>> moved_members() const;
  /// Null if there is none.
  std::shared_ptr<Member> member(const std::string& kind, const std::string& name) const;

  /// Throws `Error` unless `who` is called on the job's thread, outside a replica's callback,
  /// while the job lives and its settings hold.
  void check_caller(std::string_view who);
  /// Throws `Error` if some process has more replicas than it may have threads.
  void check_thread_for_each_replica(std::string_view when) const;
  /// Reports what has happened behind the job's back and may change its bits.
  void report_hazards();
  /// Whether LibTorch's global generator had been drawn from when the job started.
  bool drew_before_job() const { return drew_before_job_; }
  bool has_ended() const { return ended_; }
  void end(const std::string& reason);

  /// Whether a sampler gave a stock loader part of a batch, and no call of a model has followed.
  bool slice_unused = false;
  /// Reports that, since the stock loader's `drop_last` takes every such slice for a tail.
  void report_unused_slice();

  /// Marks the time in which replicas run.
  class Busy {
   public:
    explicit Busy(Runtime& job) : job_(&job) {
      job_->busy_ = true;
      job_->slice_unused = false;
    }
    ~Busy() { job_->busy_ = false; }
    Busy(const Busy&) = delete;
    Busy& operator=(const Busy&) = delete;

   private:
    Runtime* job_;
  };

 private:
  JobOptions options_;
  /// Before anything that would make LibTorch choose its kernels.
  std::unique_ptr<PortableMode> portable_;
  DistContext dist_;
  Uploads uploads_;
  std::int64_t threads_;
  Generator main_generator_;
  Notices notices_;
  std::unique_ptr<Trace> trace_;
  std::optional<std::int64_t> stop_after_;
  ThreadPool pool_;
  std::mutex shared_module_mutex_;

  std::map<std::string, std::int64_t> unnamed_;
  std::map<std::pair<std::string, std::string>, std::weak_ptr<Member>> members_;
  std::thread::id thread_ = std::this_thread::get_id();
  std::uint64_t global_seed_;
  std::int64_t failed_allocations_;
  bool drew_before_job_;
  std::atomic<bool> busy_ = false;
  std::atomic<bool> ended_ = false;
};

}  // namespace detddp::detail
