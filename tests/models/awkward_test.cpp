// Random modules from parts that a copy could get wrong. Each must train as in plain LibTorch, with
// the same bits on three layouts, or be refused on all of them.

#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include <set>

#include "support/programs.h"
#include "support/reference.h"

namespace detddp::test {
namespace {

constexpr std::int64_t kShards = 4;
constexpr int kSteps = 4;

enum class Part : std::uint8_t {
  Repeated,
  ViewOfWeight,
  AssignedTie,
  Unregistered,
  WeightNorm,
  AssignedBuffer,
  Counts,
  Teacher,
  BatchNorm,
  Dropout,
  Recomputed,
  Option,
  Member,
  Cache,
  /// The only one that has no right result.
  HiddenCounter,
};

struct Awkward : nn::Cloneable<Awkward> {
  // As in much real code, reset() does not renew every member, so a clone's are its original's.
  explicit Awkward(std::vector<Part> chosen) : parts(std::move(chosen)) {
    Awkward::reset();
    view = first->weight.t();
    tied->bias = first->bias;
    projection = torch::randn({kFeatures, kFeatures}) / 2;
  }

  void reset() override {
    for (const auto& [name, layer] : {std::pair{"first", &first},
                                      {"tied", &tied},
                                      {"normed", &normed},
                                      {"teacher", &teacher}}) {
      *layer = register_module(name, nn::Linear(kFeatures, kFeatures));
    }
    teacher->weight.set_requires_grad(false);
    norm = register_module("norm", nn::BatchNorm1d(kFeatures));
    leaky = register_module("leaky", nn::LeakyReLU());
    direction = register_parameter("direction", torch::randn({kFeatures, kFeatures}));
    u = register_buffer("u", torch::randn({kFeatures}));
    counts = register_buffer("counts", torch::zeros({kFeatures}));
  }

  at::Tensor run(Part part, const at::Tensor& x) {
    switch (part) {
      case Part::Repeated:
        return first(first(x).tanh());
      case Part::ViewOfWeight:
        return x.mm(view);
      case Part::AssignedTie:
        return tied(x);
      case Part::Unregistered:
        return x.mm(projection);
      case Part::WeightNorm:
        normed->weight = direction / direction.norm();
        return normed(x);
      case Part::AssignedBuffer:
        u = direction.detach().mv(u).tanh();
        return x + u;
      case Part::Counts:
        return x + (counts.add_(x.detach().sum(0)).clone() / 50);
      case Part::Teacher:
        teacher->weight.data().lerp_(first->weight.detach(), 0.5);
        return x.mm(teacher->weight.clone());
      case Part::BatchNorm:
        return norm(x);
      case Part::Dropout:
        return torch::dropout(x, 0.3, true);
      case Part::Recomputed: {
        const auto block = [this](const at::Tensor& y) {
          return torch::dropout(norm(first(y)), 0.3, true);
        };
        return is_reference ? block(x) : recompute(block, x);
      }
      case Part::Option:
        return leaky(x);
      case Part::Member:
        return x * gain;
      case Part::Cache:
        cache = cache.defined() ? cache : torch::linspace(1, 2, kFeatures);
        return x * cache;
      case Part::HiddenCounter:
        return x + ++calls;
    }
    return x;
  }

  at::Tensor forward(at::Tensor x) {
    for (const Part part : parts) {
      x = run(part, x);
    }
    return first(x);
  }

  /// Between steps.
  void edit(int step) {
    leaky->options.negative_slope(0.1 * step);
    gain = step < 2 ? 1 : 0.5;
  }

  std::vector<Part> parts;
  bool is_reference = false;
  double gain = 1;
  int calls = 0;
  nn::Linear first = nullptr, tied = nullptr, normed = nullptr, teacher = nullptr;
  nn::BatchNorm1d norm = nullptr;
  nn::LeakyReLU leaky = nullptr;
  at::Tensor direction, u, counts, view, projection, cache;
};

// Plain LibTorch, shard by shard. Each starts from the same state, with its replica's stream.
void reference_step(Awkward& module, const Batch<Example>& batch,
                    const std::vector<Generator>& streams) {
  const auto state = [&] {
    std::vector<at::Tensor> tensors = {module.u, module.counts, module.teacher->weight,
                                       module.norm->running_mean, module.norm->running_var};
    for (at::Tensor& tensor : tensors) {
      tensor = tensor.variable_data();
    }
    return tensors;
  };
  std::vector<at::Tensor> start;
  std::ranges::transform(state(), std::back_inserter(start), [](auto& t) { return t.clone(); });
  at::Tensor counts = start[1].clone();
  // Rank 0 is last, so that its state remains.
  for (std::int64_t rank = kShards - 1; rank >= 0; --rank) {
    for (std::size_t index = 0; const at::Tensor& tensor : state()) {
      tensor.copy_(start[index++]);
    }
    const RandomScope scope{Generator(streams[rank])};
    Awkward* replica = &module;
    (kReconstruct(replica, batch.shard(rank)) / kShards).backward();
    counts += module.counts - start[1];
  }
  module.counts.copy_(counts);
}

std::vector<Part> parts_for(std::uint64_t seed) {
  Generator random({.seed = seed});
  std::vector<Part> parts(random.integer(1, 6));
  for (Part& part : parts) {
    part = static_cast<Part>(random.integer(0, static_cast<int>(Part::HiddenCounter) + 1));
  }
  return parts;
}

// The trained module's digest, or "refused". With all ranks at hand, it checks every step.
std::string train_awkward(std::uint64_t seed, std::int64_t threads, bool alone) {
  JobOptions options = layout(kShards, threads, seed).batchnorm(BatchNormPolicy::Broadcast);
  if (alone) {
    options.rendezvous(Rendezvous{c10::make_intrusive<c10d::HashStore>(), 0, 1});
  }
  const Job job(options.on_notice([](const std::string& /*notice*/) {}));
  const auto make = [&] { return std::make_shared<Awkward>(parts_for(seed)); };
  const auto plain = twin_from(make);
  plain->is_reference = true;
  const auto rules = DetDDPOptions().combine("counts", Combine::Sum);
  DetDDP ddp = seed % 3 == 0   ? DetDDP(job, make, rules)
               : seed % 3 == 1 ? DetDDP(job, make(), rules)
                               : DetDDP(job, make(), make, rules);
  const auto model = ddp.module();
  torch::optim::SGD optimizer(ddp.parameters(), 0.02);
  for (int step = 0; step < kSteps; ++step) {
    model->edit(step);
    plain->edit(step);
    const auto [data, target] = random_examples(4 * kShards);
    const auto batch = scatter(job, data, target);
    std::vector<Generator> streams(kShards, Generator({}));
    optimizer.zero_grad();
    try {
      ddp.forward_backward(batch, [&](auto& replica, const Example& shard) {
        streams[replica.rank()] = replica.generator();
        return kReconstruct(replica, shard);
      });
    } catch (const ReplicaError& error) {
      EXPECT_TRUE(mentions(error.what(), {"register_buffer"}));
      return "refused";
    }
    if (alone) {
      plain->zero_grad();
      reference_step(*plain, batch, streams);
      EXPECT_TRUE(same_gradients(*model, *plain, 1e-3)) << "step " << step;
      for (const auto& [found, expected] : {std::pair{model->u, plain->u},
                                            {model->counts, plain->counts},
                                            {model->teacher->weight, plain->teacher->weight},
                                            {model->norm->running_var, plain->norm->running_var}}) {
        EXPECT_TRUE(close_to(found, expected, 1e-4)) << "step " << step;
      }
    }
    optimizer.step();
    for (std::size_t index = 0; const at::Tensor& parameter : plain->parameters()) {
      parameter.variable_data().copy_(model->parameters()[index++].detach());
    }
  }
  return digest(*model);
}

TEST(AwkwardModules, TrainAsInPlainLibTorchOnThreeLayoutsOrAreRefused) {
  if (!in_processes(2)) {
    return;
  }
  constexpr std::uint64_t kModules = 60;
  std::set<std::string> digests;
  std::uint64_t refusals = 0;
  for (std::uint64_t seed = 1; seed <= kModules; ++seed) {
    SCOPED_TRACE(seed);
    const std::string result = train_awkward(seed, 1, /*alone=*/true);
    EXPECT_EQ(train_awkward(seed, 3, /*alone=*/true), result);
    EXPECT_EQ(train_awkward(seed, 2, /*alone=*/false), result);
    const bool has_no_result = std::ranges::count(parts_for(seed), Part::HiddenCounter) > 0;
    EXPECT_EQ(result == "refused", has_no_result);
    has_no_result ? static_cast<void>(++refusals) : static_cast<void>(digests.insert(result));
  }
  EXPECT_EQ(digests.size() + refusals, kModules);
}

}  // namespace
}  // namespace detddp::test
