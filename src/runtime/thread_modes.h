#pragma once

// Per-thread settings that change an operator's bits.

#include <ATen/ThreadLocalState.h>

#include <array>
#include <cfenv>
#include <cstdint>

namespace detddp::detail {

/// While it lives, operators on this thread use this many threads. Fresh threads ignore
/// `at::set_num_threads`, and the count changes the bits.
class IntraOpPin {
 public:
  explicit IntraOpPin(std::int64_t threads);
  ~IntraOpPin();
  IntraOpPin(const IntraOpPin&) = delete;
  IntraOpPin& operator=(const IntraOpPin&) = delete;

 private:
  int outer_openmp_;
  bool outer_dynamic_ = false;
  int outer_mkl_ = 0;
};

/// While it lives, this thread keeps its modes, but computes as a replica does. Its end undoes what
/// a callback left changed. It costs a fraction of lending a thread its own modes.
class KeptModes {
 public:
  explicit KeptModes(std::int64_t intra_op_threads);
  ~KeptModes();
  KeptModes(const KeptModes&) = delete;
  KeptModes& operator=(const KeptModes&) = delete;

 private:
  c10::impl::ForceDispatchKeyGuard keys_;
  c10::AutogradState autograd_;
  IntraOpPin pin_;
  std::fenv_t floating_point_{};
  bool autocast_cache_;
  std::array<at::ScalarType, 2> autocast_types_;
};

/// A thread's grad, autocast, inference and floating-point modes, to be lent to other threads.
class ThreadModes {
 public:
  /// Those of the calling thread.
  explicit ThreadModes(std::int64_t intra_op_threads);

  /// While it lives, this thread computes in those modes.
  class Guard {
   public:
    explicit Guard(const ThreadModes& modes);

   private:
    at::ThreadLocalStateGuard state_;
    KeptModes kept_;
  };

 private:
  at::ThreadLocalState state_;
  std::fenv_t floating_point_{};
  std::int64_t intra_op_threads_;
};

}  // namespace detddp::detail
