// detddp's random kernels beside LibTorch's, through the same calls, on one thread.

#include <benchmark/benchmark.h>
#include <detddp/random_scope.h>
#include <torch/torch.h>

#include <functional>

#include "timing.h"

namespace {

using Call = std::function<void(const torch::Tensor&)>;

// The two alternate, so that whatever disturbs one disturbs the other.
void side_by_side(benchmark::State& state, const Call& call) {
  const torch::Tensor tensor = torch::ones({state.range(0)});
  detddp::Generator generator({});
  double stock = 0;
  double ours = 0;
  for ([[maybe_unused]] auto iteration : state) {
    stock += seconds_of([&] { call(tensor); });
    const detddp::RandomScope scope(generator);
    ours += seconds_of([&] { call(tensor); });
  }
  const auto elements = static_cast<double>(state.iterations() * tensor.numel());
  state.counters["stock ns"] = 1e9 * stock / elements;
  state.counters["detddp ns"] = 1e9 * ours / elements;
  state.counters["speed-up"] = stock / ours;
}

}  // namespace

int main(int argc, char** argv) {
  at::set_num_threads(1);
  const std::vector<std::pair<const char*, Call>> calls = {
      {"uniform", [](const torch::Tensor& t) { t.uniform_(); }},
      {"normal", [](const torch::Tensor& t) { t.normal_(); }},
      {"dropout", [](const torch::Tensor& t) { torch::dropout(t, 0.1, /*train=*/true); }},
      {"bernoulli", [](const torch::Tensor& t) { t.bernoulli_(0.5); }},
      {"exponential", [](const torch::Tensor& t) { t.exponential_(); }},
      {"integers", [](const torch::Tensor& t) { t.random_(1000); }}};
  for (const auto& [name, call] : calls) {
    benchmark::RegisterBenchmark(name, side_by_side, call)->Arg(16)->Arg(1 << 18);
  }
  benchmark::AddCustomContext("counters", "nanoseconds for each float32 element");
  benchmark::Initialize(&argc, argv);
  benchmark::RunSpecifiedBenchmarks();
}
