// Nothing passes from one replica or call to the next.

#include <ATen/autocast_mode.h>

#include <cfenv>

#include "support/checks.h"
#include "support/models.h"

namespace detddp::test {
namespace {

TEST(Leaks, EveryReplicaStartsUnderTheCallersModes) {
  for (const std::int64_t threads : {1, 2, 5}) {
    const Job job(layout(5, threads));
    DetDDP ddp(job, plain_net);
    const auto [data, target] = random_examples(10);
    ddp.forward_backward(scatter(job, data, target), [](auto& replica, const Example& shard) {
      replica.record("untouched", at::GradMode::is_enabled() &&
                                      !at::autocast::is_autocast_enabled(at::kCPU) &&
                                      std::fegetround() == FE_TONEAREST);
      at::Tensor loss = kClassify(replica, shard);
      at::GradMode::set_enabled(false);
      at::autocast::set_autocast_enabled(at::kCPU, true);
      std::fesetround(FE_UPWARD);
      return loss;
    });
    EXPECT_EQ(ddp.metrics().sum("untouched").item<int>(), 5);
  }
}

}  // namespace
}  // namespace detddp::test
