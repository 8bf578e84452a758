// The only file that sees Gloo's types, through gloo_declarations.h.

#include "distributed/gloo_backend.h"

#include <sched.h>
#include <torch/version.h>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include <iostream>
#include <sstream>

#include "distributed/deadline.h"
#include "distributed/descriptors.h"
#include "distributed/rendezvous.h"
#include "support/error.h"
#include "support/variables.h"

namespace detddp::detail {
namespace {

using c10d::ProcessGroupGloo;

static_assert(
    sizeof(ProcessGroupGloo) + sizeof(ProcessGroupGloo::Options) < gloo::StandIn::kBytes,
    "this LibTorch embeds a class of Gloo's, whose layout gloo_declarations.h does not know");

// LibTorch 2.10's Gloo announces each connection on standard output, which is the program's.
class WithoutAnnouncements {
 public:
  WithoutAnnouncements()
      : outer_(std::string_view(TORCH_VERSION).starts_with("2.10.") ? std::cout.rdbuf(held_.rdbuf())
                                                                    : nullptr) {}
  ~WithoutAnnouncements() {
    if (outer_ == nullptr) {
      return;
    }
    std::cout.rdbuf(outer_);
    for (std::string line; std::getline(held_, line);) {
      std::cout << (line.starts_with("[Gloo]") ? "" : line + '\n');
    }
  }
  WithoutAnnouncements(const WithoutAnnouncements&) = delete;
  WithoutAnnouncements& operator=(const WithoutAnnouncements&) = delete;

 private:
  std::stringstream held_;
  std::streambuf* outer_;
};

// Threads started meanwhile do not preempt others when they wake. Gloo's I/O thread otherwise
// often preempts the thread that holds its socket's lock, and then spins, which costs about a
// millisecond a round on busy cores.
class BatchSchedulingGuard {
 public:
  BatchSchedulingGuard()
      : changed_(sched_getscheduler(0) == SCHED_OTHER && set_policy(SCHED_BATCH)) {}
  ~BatchSchedulingGuard() {
    if (changed_) {
      set_policy(SCHED_OTHER);
    }
  }
  BatchSchedulingGuard(const BatchSchedulingGuard&) = delete;
  BatchSchedulingGuard& operator=(const BatchSchedulingGuard&) = delete;

 private:
  static bool set_policy(int policy) {
    const sched_param priority{};
    return sched_setscheduler(0, policy, &priority) == 0;
  }

  bool changed_;
};

std::shared_ptr<gloo::transport::Device> open_interface(bool on_one_host) {
  const auto names = variable("GLOO_SOCKET_IFNAME");
  if (!names) {
    return on_one_host ? ProcessGroupGloo::createDeviceForHostname("127.0.0.1")
                       : ProcessGroupGloo::createDefaultDevice();
  }
  const std::string first = names->substr(0, names->find(','));
  try {
    return ProcessGroupGloo::createDeviceForInterface(first);
  } catch (const std::exception&) {
    fail("Job: GLOO_SOCKET_IFNAME names \"", first,
         "\", but this host has no such interface with an address; `ip address` lists them");
  }
}

}  // namespace

c10::intrusive_ptr<c10d::Backend> make_gloo_backend(const Rendezvous& rendezvous, bool on_one_host,
                                                    std::chrono::milliseconds timeout) {
  const BatchSchedulingGuard scheduling;
  const auto options = ProcessGroupGloo::Options::create(timeout);
  check_descriptors(rendezvous.processes);
  {
    const PrivateSockets listener;
    options->devices.push_back(open_interface(on_one_host));
  }
  options->threads = 1;
  const auto store = join_rendezvous(rendezvous, timeout);
  try {
    const WithoutAnnouncements quiet;
    const PrivateSockets connections;
    return with_deadline(timeout, "one of them has stalled", [store, rendezvous, options] {
      return c10::make_intrusive<ProcessGroupGloo>(store, static_cast<int>(rendezvous.process),
                                                   static_cast<int>(rendezvous.processes), options);
    });
  } catch (const std::exception&) {
    fail("Job: process ", rendezvous.process, " found the others but cannot connect to them (",
         describe(std::current_exception()),
         "); set GLOO_SOCKET_IFNAME to an interface that all hosts can reach");
  }
}

}  // namespace detddp::detail
