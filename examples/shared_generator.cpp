// Two threads apply dropout, several times over with one seed. With LibTorch's global generator,
// which thread gets which numbers depends on timing. With a stream for each, it does not.

#include <detddp/detddp.h>
#include <torch/torch.h>

#include <future>
#include <iostream>
#include <latch>
#include <set>

namespace {

constexpr std::uint64_t kSeed = 42;
constexpr int kRuns = 8;

torch::Tensor count_survivors() {
  const torch::Tensor ones = torch::ones({4096});
  torch::Tensor total = torch::zeros({4096});
  for (int layer = 0; layer < 500; ++layer) {
    total += torch::dropout(ones, 0.5, /*train=*/true);
  }
  return total;
}

template <typename Work>
void report(const char* title, const Work& work) {
  std::cout << title << '\n';
  std::set<std::string> digests;
  for (int run = 1; run <= kRuns; ++run) {
    torch::manual_seed(kSeed);
    std::latch start(2);
    const auto launch = [&](std::uint64_t rank) {
      return std::async(std::launch::async, [&, rank] {
        start.arrive_and_wait();
        return work(rank);
      });
    };
    auto first = launch(0);
    auto second = launch(1);
    const std::string digest = detddp::digest({first.get(), second.get()});
    std::cout << "  run " << run << ": " << digest << '\n';
    digests.insert(digest);
  }
  std::cout << "  distinct results: " << digests.size() << '\n';
}

}  // namespace

int main() try {
  report("LibTorch's global generator, after manual_seed",
         [](std::uint64_t /*rank*/) { return count_survivors(); });
  report("A detddp stream for each thread", [](std::uint64_t rank) {
    const detddp::RandomScope scope(detddp::StreamKey{.seed = kSeed, .rank = rank});
    return count_survivors();
  });
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
