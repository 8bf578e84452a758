#include <detddp/random_scope.h>

#include "ops/random/routing.h"
#include "ops/random/stream.h"
#include "support/error.h"

namespace detddp {
namespace {

// Not in LibTorch's ThreadLocalDebugInfo, which would hand one generator to at::launch tasks and
// let them race for its draws. CPU backward passes run on the calling thread, so they see this.
thread_local RandomScope* innermost = nullptr;

}  // namespace

RandomScope::RandomScope(Generator& generator) : generator_(&generator) { open(); }

RandomScope::RandomScope(Generator&& generator) : generator_(&owned_.emplace(generator)) { open(); }

void RandomScope::open() {
  detail::install_routing();
  outer_ = innermost;
  innermost = this;
}

RandomScope::~RandomScope() {
  // Scopes on the heap may end out of order.
  for (RandomScope** link = &innermost; *link != nullptr; link = &(*link)->outer_) {
    if (*link == this) {
      *link = outer_;
      break;
    }
  }
}

Generator* detail::scoped_generator() noexcept {
  return innermost != nullptr ? &innermost->generator() : nullptr;
}

Generator& current_generator() {
  Generator* generator = detail::scoped_generator();
  if (generator == nullptr) {
    detail::fail(
        "current_generator: this thread has no random stream; make a Job first, or open a "
        "RandomScope on this thread");
  }
  return *generator;
}

}  // namespace detddp
