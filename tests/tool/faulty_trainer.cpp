// A user's program with a planted fault, which strikes from step 2 on: `faulty_trainer FAULT`.
// Faults with commas between them get a job each. With a second argument, it takes a stop for an
// error.

#include <ATen/CPUGeneratorImpl.h>

#include <chrono>
#include <cstdlib>
#include <future>
#include <iostream>

#include "support/error.h"
#include "support/models.h"

namespace detddp::test {
namespace {

constexpr std::size_t kBatch = 8;
constexpr std::size_t kFirstFaultySample = 2 * kBatch;

struct Data : torch::data::Dataset<Data> {
  explicit Data(std::string planted) : fault(std::move(planted)) {}

  Example get(std::size_t index) override {
    at::Tensor data = torch::randn({kFeatures});
    if (fault == "std-rand" && index >= kFirstFaultySample) {
      // The next worker gets ahead meanwhile, so this does not hang on the scheduler's whim.
      std::this_thread::sleep_for(std::chrono::milliseconds(index == kFirstFaultySample ? 200 : 0));
      data = data * (std::rand() % 1000);
    }
    if (fault == "clock" && index >= kFirstFaultySample + 2) {
      const auto now = std::chrono::steady_clock::now().time_since_epoch().count();
      data = data + torch::rand({kFeatures}, at::detail::createCPUGenerator(now));
    }
    if (fault == "sample" && index == kFirstFaultySample + 5) {
      data[0] += 1e-3;
    }
    return {data, torch::tensor(static_cast<std::int64_t>(index) % kClasses)};
  }
  std::optional<std::size_t> size() const override { return 5 * kBatch; }

  std::string fault;
};

struct Net : nn::Module {
  at::Tensor forward(const at::Tensor& input) {
    return second(torch::dropout(first(input), 0.2, true));
  }

  nn::Linear first = register_module("first", nn::Linear(kFeatures, 9));
  nn::Linear second = register_module("second", nn::Linear(9, kClasses));
  int calls = 0;
};

at::Tensor with_a_bit_flipped(const at::Tensor& gradient) {
  at::Tensor flipped = gradient.clone();
  flipped.view(torch::kInt).flatten()[0].bitwise_xor_(1 << 12);
  return flipped;
}

void train(const std::string& fault) {
  const bool syncs = fault.starts_with("sync");
  const Job job(JobOptions(fault == "seed" ? 2 : 1, 4)
                    .batchnorm(syncs ? BatchNormPolicy::Sync : BatchNormPolicy::Average));
  const auto threads = static_cast<double>(job.threads());
  DetDDP ddp(job, [] { return std::make_shared<Net>(); });
  auto loader =
      make_data_loader(Data(fault).map(torch::data::transforms::Stack<>()),
                       DetSampler(job, 5 * kBatch, kBatch, SamplerOptions().shuffle(false)));
  torch::optim::SGD optimizer(ddp.parameters(), 0.5);
  for (auto& batch : loader.epoch(0)) {
    const auto strikes = [&](const char* name) { return fault == name && batch.shape.index >= 2; };
    optimizer.zero_grad();
    ddp.forward_backward(batch, [&](auto& replica, const Example& shard) {
      at::Tensor output = replica->forward(shard.data);
      if (strikes("counter")) {
        output = output * ++replica->calls;
      }
      if (syncs) {
        const bool forward = strikes("sync-forward") && replica.rank() == 3;
        const bool backward = strikes("sync-backward") && replica.rank() == 2;
        output = output.pow(2).mul(forward ? threads : 1);
        // Backward reaches this hook after the layer's collective.
        output.register_hook(
            [=](const at::Tensor& gradient) { return gradient.div(backward ? threads : 1); });
        output = torch::batch_norm(output, {}, {}, {}, {}, /*training=*/true, 0, 1e-5, false);
      }
      if (strikes("thread") && replica.rank() == 3) {
        output =
            output + std::async(std::launch::async, [] { return torch::rand({kClasses}); }).get();
      }
      if (strikes("gradient") && replica.rank() == 1) {
        const at::Tensor bias = replica->second->bias.clone();
        bias.register_hook(with_a_bit_flipped);
        output = output + (bias - bias.detach());
      } else {
        output = output + (replica->second->bias - replica->second->bias.detach());
      }
      return nn::functional::cross_entropy(output, shard.target);
    });
    if (strikes("optimizer")) {
      optimizer.param_groups()[0].options().set_lr(1 / threads);
    }
    optimizer.step();
  }
}

}  // namespace
}  // namespace detddp::test

int main(int argc, char** argv) try {
  std::istringstream faults(std::vector<std::string>(argv, argv + argc).at(1));
  for (std::string fault; std::getline(faults, fault, ',');) {
    detddp::test::train(fault);
  }
} catch (const detddp::StopRequested&) {
  std::cout << "unwound\n";
  return argc > 2 ? 3 : 0;
} catch (...) {
  std::cerr << detddp::detail::describe(std::current_exception()) + "\n";
  return 1;
}
