// What a run holds besides weights and stock optimizers resumes, or the save says that it will not.

#include <torch/script.h>

#include "checkpoint/snapshot_file.h"
#include "support/optimizers.h"
#include "support/programs.h"
#include "support/reference.h"

namespace detddp::test {
namespace {

struct TwoHeads : nn::Module {
  at::Tensor forward(const at::Tensor& input, bool odd) {
    seen = torch::cat({seen, input.detach().sum().unsqueeze(0)});
    return (odd ? second : first)(body(input + seen.mean()).tanh());
  }

  nn::Linear body = register_module("body", nn::Linear(kFeatures, 5));
  nn::Linear first = register_module("first", nn::Linear(5, kClasses));
  nn::Linear second = register_module("second", nn::Linear(5, kClasses));
  at::Tensor seen = register_buffer("seen", torch::zeros({1}));
};

// One start of a program, which trains from its checkpoint on, up to a step.
struct Start {
  Start(const std::filesystem::path& path, std::uint64_t last, std::int64_t threads)
      : file(path), until(last), job(notices.of(layout(3, threads))) {}

  void backward() {
    const auto [data, target] = random_examples(7);
    ddp.forward_backward(scatter(job, data, target), [&](auto& replica, const Example& shard) {
      return nn::functional::cross_entropy(replica->forward(shard.data, ddp.steps() % 2 == 1),
                                           shard.target);
    });
  }
  void loop(const std::function<void()>& step) {
    checkpoint.add(ddp).resume(file);
    while (ddp.steps() < until) {
      step();
    }
    checkpoint.save(file);
  }
  void train(optim::Optimizer& optimizer, const std::function<void()>& after_step = [] {}) {
    loop([&] {
      optimizer.zero_grad();
      backward();
      ddp.step(optimizer);
      after_step();
    });
  }

  std::filesystem::path file;
  std::uint64_t until;
  Notices notices;
  Job job;
  DetDDP<TwoHeads> ddp{job, [] { return std::make_shared<TwoHeads>(); },
                       DetDDPOptions().combine("seen", Combine::First)};
  Checkpoint checkpoint{job};
};

struct Resumption {
  bool same_weights = true;
  bool same_file = true;
  std::string notices;
};

// Compares a run that starts again after every step with an unbroken one.
Resumption resumption_of(const std::function<void(Start&)>& program) {
  const ScratchFolder folder;
  Resumption result;
  const auto run_until = [&](const char* name, std::uint64_t until, std::int64_t threads) {
    Start start(folder.path() / name, until, threads);
    program(start);
    result.notices += start.notices.text;
    return digest(*start.ddp.module());
  };
  const std::string unbroken = run_until("unbroken", 9, 1);
  for (std::uint64_t step = 0; step < 9; ++step) {
    EXPECT_NE(run_until("broken", step, 2), unbroken);
  }
  result.same_weights = run_until("broken", 9, 3) == unbroken;
  result.same_file = read_file(folder.path() / "broken") == read_file(folder.path() / "unbroken");
  return result;
}

void expect_resumes(const std::function<void(Start&)>& program) {
  const Resumption result = resumption_of(program);
  EXPECT_TRUE(result.same_weights);
  EXPECT_TRUE(result.same_file);
  EXPECT_EQ(result.notices, "");
}

template <typename Optimizer>
void train_with(Start& start) {
  Optimizer optimizer(start.ddp.parameters());
  start.checkpoint.add(optimizer);
  start.train(optimizer);
}

TEST(TrainingState, OptimizersWithTheirOwnSaveOrAStateDictResume) {
  expect_resumes(train_with<SignMomentum>);
  expect_resumes(train_with<Lookahead>);
  expect_resumes(train_with<SavingLion>);
  expect_resumes(train_with<StatefulAverage>);
}

TEST(TrainingState, ADerivedOptimizersStateIsStoredOnce) {
  const ScratchFolder folder;
  Start start(folder.path() / "file", 3, 1);
  train_with<Lookahead>(start);
  const detail::Snapshot snapshot = detail::read_snapshot(start.file);
  // The weight, Adam's two averages, and the slow weight.
  EXPECT_EQ(std::ranges::count_if(snapshot.tensors,
                                  [](const auto& entry) {
                                    return entry.second.sizes() == at::IntArrayRef{5, kFeatures};
                                  }),
            4);
}

TEST(TrainingState, AnOptimizerOfUnknownStateIsRefusedOrReportedUntilItHasAnAdapter) {
  EXPECT_TRUE(
      refused([] { resumption_of(train_with<Lion>); }, {"Checkpoint::add", "Lion", "param_state"}));
  expect_resumes([](Start& start) {
    Lion optimizer(start.ddp.parameters());
    optim::StepLR scheduler(optimizer, 2, 0.5);
    start.checkpoint.add(optimizer, OptimizerAdapter().param_state<LionParamState>())
        .add(scheduler);
    start.train(optimizer, [&] { scheduler.step(); });
  });

  const Resumption forgetful = resumption_of(train_with<Average>);
  EXPECT_FALSE(forgetful.same_weights);
  EXPECT_TRUE(mentions(forgetful.notices, {"Average", "other members", "Stateful"}));
  expect_resumes([](Start& start) {
    Average optimizer(start.ddp.parameters());
    start.checkpoint.add(optimizer, OptimizerAdapter().members([&](StateDict& state) {
      state.add(optimizer.steps, "steps").add(optimizer.averages, "averages");
    }));
    start.train(optimizer);
  });
}

TEST(TrainingState, SchedulersResume) {
  for (const bool adds : {true, false}) {
    const auto check = [&](auto make, auto step) {
      const Resumption result = resumption_of([&](Start& start) {
        optim::SGD optimizer(start.ddp.parameters(), 0.1);
        auto scheduler = make(optimizer);
        start.checkpoint.add(optimizer);
        if (adds) {
          start.checkpoint.add(scheduler);
        }
        start.train(optimizer, [&] { step(scheduler, start.ddp.steps()); });
      });
      EXPECT_EQ(result.same_weights, adds);
      EXPECT_EQ(result.notices, "");
    };
    const auto plain_step = [](auto& scheduler, std::uint64_t /*step*/) { scheduler.step(); };
    check([](auto& optimizer) { return optim::StepLR(optimizer, 3, 0.5); }, plain_step);
    check([](auto& optimizer) { return WarmupCosineLR(optimizer, 2, 8, 0.1); }, plain_step);
    using Plateau = optim::ReduceLROnPlateauScheduler;
    check(
        [](auto& optimizer) {
          return Plateau(optimizer, Plateau::min, 0.5, 1, 1e-4, Plateau::rel, 2);
        },
        [](auto& scheduler, std::uint64_t step) { scheduler.step(static_cast<float>(step)); });
  }
}

TEST(TrainingState, ASchedulerOfOnesOwnIsReportedUnlessItIsStateful) {
  struct Decay : optim::LRScheduler {
    using LRScheduler::LRScheduler;
    std::vector<double> get_lrs() override { return {rate *= 0.9}; }
    double rate = 0.1;
  };
  struct StatefulDecay : Decay, Stateful {
    using Decay::Decay;
    void state_dict(StateDict& state) override { state.add(rate, "rate"); }
  };
  const auto program = []<typename Scheduler>(std::type_identity<Scheduler> /*type*/) {
    return [](Start& start) {
      optim::SGD optimizer(start.ddp.parameters(), 0.1);
      Scheduler scheduler(optimizer);
      start.checkpoint.add(optimizer).add(scheduler);
      start.train(optimizer, [&] { scheduler.step(); });
    };
  };
  expect_resumes(program(std::type_identity<StatefulDecay>()));
  EXPECT_TRUE(
      mentions(resumption_of(program(std::type_identity<Decay>())).notices, {"Decay", "Stateful"}));
}

TEST(TrainingState, GroupsAddedAndParametersUnfrozenLaterResume) {
  expect_resumes([](Start& start) {
    const auto net = start.ddp.module();
    net->body->weight.set_requires_grad(false);
    optim::AdamW optimizer(net->first->parameters(), 0.01);
    WarmupCosineLR scheduler(optimizer, 1, 12);
    start.checkpoint.add(optimizer).add(scheduler);
    start.train(optimizer, [&] {
      if (start.ddp.steps() == 3) {
        net->body->weight.set_requires_grad(true);
        optimizer.add_param_group(
            {net->body->parameters(), std::make_unique<optim::AdamWOptions>(0.1)});
      } else if (start.ddp.steps() == 5) {
        optimizer.param_groups()[0].params().push_back(net->second->bias);
        net->first->bias.set_requires_grad(false);
      }
      scheduler.step();
    });
  });
}

TEST(TrainingState, GradientsThatTheLoopKeepsResume) {
  const auto with_step = [](void (*step)(Start&, optim::Optimizer&)) {
    return [=](Start& start) {
      optim::Adam optimizer(start.ddp.parameters(), 0.1);
      start.checkpoint.add(optimizer);
      start.loop([&] { step(start, optimizer); });
    };
  };
  expect_resumes(with_step([](Start& start, optim::Optimizer& optimizer) {
    optimizer.zero_grad(/*set_to_none=*/false);
    start.backward();
    optimizer.step();
  }));
  // Accumulated over three calls.
  expect_resumes(with_step([](Start& start, optim::Optimizer& optimizer) {
    if (start.ddp.steps() % 3 == 0) {
      optimizer.zero_grad();
    }
    start.backward();
    if (start.ddp.steps() % 3 == 0) {
      optimizer.step();
    }
  }));
  // The same, with a write to the weights that is no step.
  expect_resumes(with_step([](Start& start, optim::Optimizer& optimizer) {
    start.backward();
    start.ddp.parameters().front().detach().clamp_(-5, 5);
    if (start.ddp.steps() % 2 == 0) {
      optimizer.step();
      optimizer.zero_grad();
    }
  }));
  // Never cleared.
  expect_resumes(with_step([](Start& start, optim::Optimizer& optimizer) {
    start.backward();
    optimizer.step();
  }));
}

TEST(TrainingState, GradientsThatTheLoopDropsAreNotStored) {
  const ScratchFolder folder;
  Start start(folder.path() / "file", 5, 1);
  optim::SGD optimizer(start.ddp.parameters(), 0.1);
  start.loop([&] {
    optimizer.zero_grad();
    start.backward();
    optimizer.step();
  });
  ASSERT_TRUE(start.ddp.parameters().front().grad().defined());
  for (const auto& entry : detail::read_snapshot(start.file).tensors) {
    EXPECT_FALSE(entry.first.ends_with("/grad")) << entry.first;
  }
}

TEST(TrainingState, EveryDtypeStridesAndVectorsReturn) {
  const ScratchFolder folder;
  const Job job(layout(3, 1));
  std::vector<at::Tensor> tensors{torch::randn({2, 3, 4}).permute({2, 0, 1}),
                                  {},
                                  torch::eye(2).to_sparse(),
                                  torch::randn({1100, 1, 1000}).transpose(0, 2)};
  for (const auto type : {at::kComplexDouble, at::kComplexHalf, at::kFloat8_e4m3fnuz,
                          at::kFloat8_e8m0fnu, at::kBits16, at::kBFloat16, at::kUInt64}) {
    tensors.push_back(torch::randint(256, {3, 32}, at::kByte).view(type));
  }
  std::vector<std::vector<float>> numbers{{}, {0.1F, -INFINITY}};
  bool flag = true;
  std::size_t large = SIZE_MAX;
  const auto saved = std::tuple(tensors, numbers, flag, large);
  Checkpoint checkpoint(job);
  checkpoint.add(tensors, "tensors")
      .add(numbers, "numbers")
      .add(flag, "flag")
      .add(large, "l\xe4rge");
  checkpoint.require("path", "caf\xe9").save(folder.path() / "file");
  std::tie(tensors, numbers, flag, large) = decltype(saved)();
  checkpoint.load(folder.path() / "file");

  EXPECT_EQ(digest(tensors), digest(std::get<0>(saved)));
  EXPECT_EQ(tensors.front().strides(), std::get<0>(saved).front().strides());
  EXPECT_EQ(std::tie(numbers, flag, large), std::tuple(std::get<1>(saved), true, SIZE_MAX));
  EXPECT_TRUE(
      refused([&] { Checkpoint(job).require("path", "caf\xe8").load(folder.path() / "file"); },
              {"path = caf\\xe9"}));
}

TEST(TrainingState, HoldersAndTorchScriptAreAddedAndATieLoadsIntoAnUntiedModel) {
  const ScratchFolder folder;
  const Job job(layout(3, 1));
  const nn::Linear twice(2, 2);
  const nn::Sequential tied(twice, twice);
  torch::jit::Module script("script");
  script.register_parameter("weight", torch::ones({2}), false);
  script.register_buffer("positions", torch::arange(3).expand({2, 3}));
  Checkpoint checkpoint(job);
  checkpoint.add(tied, "tied").add(script, "script").save(folder.path() / "file");
  script.attr("weight").toTensor().zero_();
  checkpoint.load(folder.path() / "file");
  EXPECT_TRUE(same_bits(script.attr("weight").toTensor(), torch::ones({2})));

  const nn::Sequential untied(nn::Linear(2, 2), nn::Linear(2, 2));
  EXPECT_TRUE(load_weights(untied, folder.path() / "file", "tied").unused.empty());
  EXPECT_EQ(digest(*untied), digest(*tied));
}

TEST(TrainingState, EachForgottenPartIsReportedAtTheFirstSave) {
  const ScratchFolder folder;
  Notices notices;
  const Job job(notices.of(layout(3, 1)));
  DetDDP ddp(job, plain_net);
  DetDDP head(job, [] { return nn::Linear(kClasses, kClasses); });
  const auto parameters = ddp.parameters();
  optim::SGD added({parameters.front()}, 0.1);
  optim::SGD forgotten({parameters.back()}, 0.1);
  GradScaler scaler(job);
  DetSampler shuffled(job, 8, 8);
  DetSampler in_order(job, 8, 8, SamplerOptions().shuffle(false));
  shuffled.next(8);
  while (in_order.next(8)) {
  }
  ddp.forward_backward(scatter(job, torch::ones({3, kFeatures}), torch::ones({3})),
                       [&](auto& replica, auto& shard) {
                         return replica.local(head)->forward(replica->forward(shard.data)).mean();
                       });
  ASSERT_TRUE(scaler.unscale(added));
  scaler.update();
  added.step();
  forgotten.step();
  Checkpoint(job).add(ddp).add(added).save(folder.path() / "file");
  EXPECT_TRUE(mentions(
      notices.text,
      {"the model \"1\" was not added", "the sampler \"0\" was not added",
       "the loss scaler \"0\" was not added",
       "an optimizer was not added for \"" + ddp.module()->named_parameters().back().key()}));
  EXPECT_EQ(notices.text.find("sampler \"1\""), std::string::npos);
}

TEST(TrainingState, APathThatCannotBeWrittenIsFoundBeforeTraining) {
  const ScratchFolder folder;
  Notices notices;
  const Job job(notices.of(layout(3, 1)));
  Checkpoint checkpoint(job);
  checkpoint.check_writable(folder.path() / "new" / "file");
  EXPECT_FALSE(checkpoint.resume(folder.path() / "file"));
  EXPECT_TRUE(std::filesystem::is_empty(folder.path()) && notices.text.empty());

  write_file(folder.path() / "plain", "");
  EXPECT_TRUE(refused([&] { checkpoint.check_writable(folder.path() / "plain" / "file"); },
                      {"cannot write", "Not a directory"}));
  EXPECT_TRUE(refused([&] { checkpoint.check_writable(folder.path()); }, {"not a regular file"}));
  EXPECT_TRUE(refused([&] { checkpoint.check_writable(folder.path() / std::string(250, 'x')); },
                      {"too long"}));
  EXPECT_FALSE(checkpoint.resume(folder.path() / "plain" / "file"));
  EXPECT_TRUE(mentions(notices.text, {"a save to this path will fail"}));
}

TEST(TrainingState, AParameterFrozenJustBeforeTheFirstStepStaysFrozen) {
  expect_resumes([](Start& start) {
    optim::SGD optimizer(start.ddp.parameters(), 0.1);
    start.checkpoint.add(optimizer);
    start.loop([&] {
      if (start.ddp.steps() % 6 == 0) {
        start.ddp.parameters().front().set_requires_grad(start.ddp.steps() > 0);
      }
      optimizer.zero_grad();
      start.backward();
      optimizer.step();
    });
  });
}

TEST(TrainingState, OnlyABufferThatGrewMayChangeItsShapeAndAStatefulLayerReturns) {
  struct Counter : nn::Module, Stateful {
    void state_dict(StateDict& state) override { state.add(calls, "calls"); }
    int calls = 0;
  };
  struct Masked : nn::Module {
    explicit Masked(std::int64_t size) : mask(register_buffer("mask", torch::ones({size}))) {}
    at::Tensor mask;
    std::shared_ptr<Counter> counter = register_module("counter", std::make_shared<Counter>());
  };
  const ScratchFolder folder;
  const auto file = folder.path() / "file";
  const Job job(layout(3, 1));
  Masked saved(4);
  Masked other(16);
  Checkpoint checkpoint(job);
  checkpoint.add(saved).save(file);
  EXPECT_TRUE(
      refused([&] { Checkpoint(job).add(other).load(file); }, {"[4]", "[16]", "resize_(0)"}));
  EXPECT_TRUE(refused([&] { load_weights(other, file); }, {"[4]", "[16]"}));

  saved.mask.resize_({6}).fill_(2);
  saved.counter->calls = 3;
  checkpoint.save(file);
  Checkpoint(job).add(other).load(file);
  EXPECT_TRUE(same_bits(other.mask, saved.mask));
  EXPECT_EQ(other.counter->calls, 3);
}

TEST(TrainingState, ALateFreeParameterAndTensorsThatStartAsOneResume) {
  expect_resumes([](Start& start) {
    at::Tensor temperature = torch::ones({}).requires_grad_();
    at::Tensor fast = torch::zeros({2});
    at::Tensor slow = fast;
    optim::Adam optimizer(start.ddp.parameters());
    start.checkpoint.add(optimizer)
        .add(temperature, "temperature")
        .add(fast, "fast")
        .add(slow, "slow");
    start.train(optimizer, [&] {
      if (start.ddp.steps() == 2) {
        optimizer.add_param_group(std::vector{temperature});
      }
      fast = fast + 1;
      slow = slow.lerp(fast, 0.1);
      optimizer.zero_grad();
      (temperature * slow).sum().backward();
      optimizer.step();
    });
  });
}

TEST(TrainingState, MembersBesideATypedStateAndOptionsWithoutSerializeAreReported) {
  struct BareOptions : optim::OptimizerCloneableOptions<BareOptions> {
    double get_lr() const override { return 0.1; }
  };
  struct CountingLion : Lion {
    explicit CountingLion(const std::vector<at::Tensor>& parameters) : Lion(parameters) {
      param_groups_[0].set_options(std::make_unique<BareOptions>());
    }
    std::int64_t steps = 0;
  };
  const ScratchFolder folder;
  Start start(folder.path() / "file", 1, 1);
  CountingLion optimizer(start.ddp.parameters());
  start.checkpoint.add(optimizer, OptimizerAdapter().param_state<LionParamState>());
  start.train(optimizer);
  EXPECT_TRUE(mentions(start.notices.text, {"other members", "only the rate is saved"}));
}

}  // namespace
}  // namespace detddp::test
