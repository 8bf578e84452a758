// What copies cannot follow is found, and then computed on the wrapped module, or refused.

#include <random>

#include "frontend/object_bytes.h"
#include "support/programs.h"
#include "support/reference.h"

namespace detddp::test {
namespace {

struct Tempered : nn::Module {
  at::Tensor forward(const at::Tensor& x) {
    return layer(x.mm(projection) * gains[0]).sin() / temperature;
  }

  float temperature = 1;
  std::vector<double> gains{1};
  at::Tensor projection = torch::randn({kFeatures, kFeatures});
  nn::Linear layer = register_module("layer", nn::Linear(kFeatures, kFeatures));
};

std::shared_ptr<Tempered> make_tempered() { return std::make_shared<Tempered>(); }

TEST(CopyCheck, AStaleAddressOnTheHeapIsNotTakenForAMember) {
  nn::Sequential net = noisy_net();
  const void* const address = net->parameters().front().unsafeGetTensorImpl();
  const auto plant = [&](const void* unused) {
    std::memcpy(const_cast<void*>(unused), static_cast<const void*>(&address), sizeof(address));
  };
  // In the storage of an empty optional, and past an object's end where malloc has left room.
  auto& norm = *net[2]->as<nn::BatchNorm1d>();
  norm.options.momentum(std::nullopt);
  plant(&norm.options.momentum());
  if (const auto bytes = detail::object_bytes(net.ptr()); bytes.size() > sizeof(*net)) {
    plant(bytes.last(sizeof(address)).data());
  }
  const Job job(layout(3, 1));
  DetDDP ddp(job, net);
  const auto [data, target] = random_examples(6);
  int calls = 0;
  ddp.forward_backward(scatter(job, data, target), [&](auto& replica, const Example& shard) {
    ++calls;
    return kClassify(replica, shard);
  });
  EXPECT_EQ(calls, 3);
}

TEST(CopyCheck, AMemberThatChangesLaterMakesReplicasRunOnTheModule) {
  using Change = void (*)(Tempered&);
  for (const auto& [change, where] : std::vector<std::pair<Change, const char*>>{
           {[](Tempered& module) { module.temperature = 2; }, "aten::div"},
           {[](Tempered& module) { module.projection.mul_(2); }, "aten::mm"},
           {[](Tempered& module) { module.projection = torch::eye(kFeatures); }, "aten::mm"},
           {[](Tempered& module) { module.layer->bias = torch::ones({kFeatures}); },
            "aten::addmm"}}) {
    Notices notices;
    const Job job(notices.of(layout(4, 2)));
    const auto plain = twin_from(make_tempered);
    DetDDP ddp(job, make_tempered);
    const auto model = ddp.module();
    EXPECT_TRUE(trains_like(job, ddp, plain));
    EXPECT_EQ(notices.text, "");
    change(*model);
    change(*plain);
    EXPECT_TRUE(trains_like(job, ddp, plain));
    EXPECT_TRUE(
        mentions(notices.text, {"differs from the module", where, "in turn", "for_each_copy"}));
  }
}

struct Lazy : nn::Module {
  at::Tensor forward(const at::Tensor& x) {
    is_built = true;
    width = kFeatures;
    return layer(x) * (gain * other_gain);
  }

  nn::Linear layer = register_module("layer", nn::Linear(kFeatures, kFeatures));
  bool is_built = false;
  std::uint8_t gain = 1;
  alignas(8) int width = 0;
  float other_gain = 1;
};

TEST(CopyCheck, AMemberBesideOneThatForwardWritesIsStillWatched) {
  for (const bool beside_the_flag : {true, false}) {
    Notices notices;
    const Job job(notices.of(layout(4, 2)));
    const auto make = [] { return std::make_shared<Lazy>(); };
    const auto plain = twin_from(make);
    DetDDP ddp(job, make);
    const auto model = ddp.module();
    EXPECT_TRUE(trains_like(job, ddp, plain));
    EXPECT_EQ(notices.text, "");
    plain->gain = model->gain = beside_the_flag ? 2 : 1;
    plain->other_gain = model->other_gain = beside_the_flag ? 1 : 2;
    EXPECT_TRUE(trains_like(job, ddp, plain));
  }
}

TEST(CopyCheck, AChangeBehindAPointerIsFoundWhenTheModuleWasAskedFor) {
  Notices notices;
  const Job job(notices.of(layout(4, 2)));
  const auto plain = twin_from(make_tempered);
  DetDDP ddp(job, make_tempered);
  EXPECT_TRUE(trains_like(job, ddp, plain));
  plain->gains[0] = ddp.module()->gains[0] = 3;
  EXPECT_TRUE(trains_like(job, ddp, plain));
  EXPECT_TRUE(mentions(notices.text, {"aten::mul", "last compared at step 0"}));
}

struct TwoTasks : nn::Module {
  at::Tensor forward(const at::Tensor& x, bool second) {
    return second ? layer(x) / temperature : layer(x);
  }

  nn::Linear layer = register_module("layer", nn::Linear(kFeatures, kFeatures));
  double temperature = 1;
};

TEST(CopyCheck, AChangeThatTheFirstCallDoesNotShowIsNotLost) {
  for (const BatchNormPolicy policy : {BatchNormPolicy::Average, BatchNormPolicy::Sync}) {
    Notices notices;
    const Job job(notices.of(layout(4, 2)).batchnorm(policy));
    DetDDP ddp(job, [] { return std::make_shared<TwoTasks>(); });
    const auto model = ddp.module();
    const at::Tensor data = torch::randn({8, kFeatures});
    ddp.forward(data, false);
    model->temperature = 0.1;
    ddp.forward(data, false);
    EXPECT_TRUE(mentions(notices.text, {"a member of the module was changed", "for_each_copy"}));
    if (policy == BatchNormPolicy::Sync) {
      ddp.for_each_copy([](TwoTasks& module) { module.temperature = 0.1; });
    }
    EXPECT_TRUE(close_to(ddp.forward(data, true), model->forward(data, true), 1e-5));
  }
}

TEST(CopyCheck, AWeightThatIsAssignedToAStockLayerAfterWrappingIsUsed) {
  Notices notices;
  const Job job(notices.of(layout(3, 2)));
  nn::Linear plain = twin_from([] { return nn::Linear(kFeatures, kFeatures); });
  nn::Linear model(kFeatures, kFeatures);
  DetDDP ddp(job, model);
  plain->weight = model->weight = torch::ones({kFeatures, kFeatures});
  EXPECT_TRUE(trains_like(job, ddp, plain));
  EXPECT_TRUE(mentions(notices.text, {"aten::addmm"}));
}

TEST(CopyCheck, ASecondModelIsCheckedToo) {
  Notices notices;
  const Job job(notices.of(layout(3, 2)));
  DetDDP ddp(job, plain_net);
  const auto front = make_tempered();
  const DetDDP wrapped_front(job, front, make_tempered);
  const Example batch = random_examples(9);
  const at::Tensor loss = ddp.forward_backward(
      scatter(job, batch.data, batch.target), [&](auto& replica, const Example& shard) {
        return replica->forward(replica.local(wrapped_front)->forward(shard.data)).mean();
      });
  EXPECT_NEAR(loss.item<double>(),
              ddp.module()->forward(front->forward(batch.data)).mean().item<double>(), 1e-6);
  EXPECT_TRUE(mentions(notices.text, {"model \"1\"", "operator"}));
}

TEST(CopyCheck, WhereReplicasCannotRunInTurnADifferenceIsRefusedInEveryProcess) {
  if (!in_processes(2)) {
    return;
  }
  const Job job(layout(4, 2).batchnorm(BatchNormPolicy::Sync));
  DetDDP ddp(job, make_tempered);
  const auto call = [&, batch = random_examples(8)] {
    ddp.forward_backward(scatter(job, batch.data, batch.target), kReconstruct);
  };
  ddp.module()->temperature = job.process() == 1 ? 2 : 1;
  EXPECT_TRUE(refused(call, {"replica 2", "aten::div", "Sync needs a copy", "for_each_copy"}));
  ddp.for_each_copy([](Tempered& module) { module.temperature = 2; });
  call();
  EXPECT_EQ(ddp.steps(), 1);
}

TEST(CopyCheck, ASteadyStepAndForEachCopyCauseNoTrial) {
  Notices notices;
  const Job job(notices.of(layout(4, 2)));
  const auto plain = twin_from(make_tempered);
  DetDDP ddp(job, make_tempered);
  std::atomic<int> trials = 0;
  const auto count_trials = [&] {
    const Example batch = random_examples(8);
    ddp.forward_backward(scatter(job, batch.data, batch.target), [&](auto& replica, auto& shard) {
      trials += replica.is_trial();
      return kReconstruct(replica, shard);
    });
    return trials.exchange(0);
  };
  EXPECT_EQ(count_trials(), 3);
  EXPECT_EQ(count_trials(), 0);

  const auto change = [](Tempered& module) {
    module.temperature *= 2;
    module.projection.normal_();
    module.layer->bias.detach().add_(1);
  };
  twin_from([&] { change(*plain); });
  ddp.for_each_copy(change);
  EXPECT_EQ(count_trials(), 0);
  EXPECT_TRUE(trains_like(job, ddp, plain));
  EXPECT_EQ(notices.text, "");
}

TEST(CopyCheck, EvaluateRunsTrialsOnlyIfACopyIsLikelyToDiffer) {
  Notices notices;
  const Job job(notices.of(layout(4, 2)));
  const auto calls_of = [&](auto& ddp) {
    std::atomic<int> calls = 0;
    const auto [data, target] = random_examples(8);
    ddp.evaluate(scatter(job, data, target), [&](auto& replica, const Example& shard) {
      ++calls;
      replica.record("sum", replica->forward(shard.data).sum());
    });
    return calls.load();
  };
  DetDDP ddp(job, make_tempered);
  EXPECT_EQ(calls_of(ddp), 4);
  const auto model = ddp.module();
  EXPECT_EQ(calls_of(ddp), 4);
  EXPECT_EQ(notices.text, "");
  model->temperature = 2;
  EXPECT_GT(calls_of(ddp), 4);
  EXPECT_TRUE(mentions(notices.text, {"model \"0\"", "aten::div"}));
  DetDDP other(job, make_tempered(), make_tempered);
  calls_of(other);
  EXPECT_TRUE(mentions(notices.text, {"model \"1\"", "aten::mm"}));
}

TEST(CopyCheck, StateInTheCallbackIsNotBlamedOnAResultThatTheModuleStores) {
  struct Storing : nn::Module {
    at::Tensor forward(const at::Tensor& x) { return last = layer(x); }

    nn::Linear layer = register_module("layer", nn::Linear(kFeatures, kFeatures));
    at::Tensor last;
  };
  for (const bool skips_trials : {true, false}) {
    Notices notices;
    const Job job(notices.of(layout(3, 2)));
    DetDDP ddp(job, [] { return std::make_shared<Storing>(); });
    std::vector<at::Tensor> states(3, torch::zeros({kFeatures}));
    const auto [data, target] = random_examples(6);
    ddp.forward_backward(scatter(job, data, target), [&](auto& replica, const Example& shard) {
      const at::Tensor output = replica->forward(shard.data + states[replica.rank()]);
      if (!skips_trials || !replica.is_trial()) {
        states[replica.rank()] = output.detach();
      }
      return output.mean();
    });
    EXPECT_EQ(notices.text.empty(), skips_trials);
    EXPECT_TRUE(skips_trials || mentions(notices.text, {"have changed it", "is_trial"}));
  }
}

TEST(CopyCheck, TrialsLeaveNoMark) {
  const auto train = [](bool check) {
    Notices notices;
    const Job job(notices.of(layout(3, 2).batchnorm(BatchNormPolicy::Sync)));
    const auto forward = [](Custom& self, const at::Tensor& x) { return self.parts->forward(x); };
    DetDDP ddp(
        job, [&] { return std::make_shared<Custom>(noisy_net(), forward); },
        DetDDPOptions().check_copies(check));
    const auto [data, target] = random_examples(9);
    const at::Tensor seen = torch::zeros({3});
    ddp.forward_backward(scatter(job, data, target), [&](auto& replica, Example& shard) {
      seen[replica.rank()] += 1;
      shard.data.mul_(2).unsqueeze_(0);
      shard.data = shard.data[0] + 1;
      return kClassify(replica, shard);
    });
    ddp.forward(data).square().mean().backward();
    EXPECT_EQ(notices.text, "");
    return digest(*ddp.module()) + digest({ddp.parameters()[0].grad(), seen, torch::rand({1})});
  };
  EXPECT_EQ(train(true), train(false));
}

struct Stateful : nn::Module {
  using Step = at::Tensor (*)(Stateful&);
  explicit Stateful(Step next) : step(next) {}
  at::Tensor forward(const at::Tensor& x) { return x * weight * step(*this); }

  Step step;
  int calls = 0;
  at::Tensor weight = register_parameter("weight", torch::ones({kFeatures}));
  at::Tensor plain = torch::ones({1});
  std::vector<at::Tensor> listed{register_buffer("listed", torch::ones({1}))};
  at::Tensor view = register_buffer("viewed", torch::ones({2})).narrow(0, 0, 1);
};

// The error, or else the notices.
std::string outcome_of(Stateful::Step step) {
  Notices notices;
  const Job job(notices.of(layout(3, 1)));
  DetDDP ddp(job, [&] { return std::make_shared<Stateful>(step); });
  try {
    ddp.forward(torch::ones({3, kFeatures}));
  } catch (const ReplicaError& error) {
    EXPECT_EQ(ddp.module()->plain.item<int>(), 1);
    return std::string("refused: ") + error.what();
  }
  return notices.text;
}

TEST(CopyCheck, StateThatEachThreadWouldKeepForItselfIsRefused) {
  EXPECT_TRUE(mentions(outcome_of([](Stateful& m) { return torch::full({1}, ++m.calls); }),
                       {"refused", "a member of the module", "aten::full", "register_buffer"}));
  EXPECT_TRUE(mentions(outcome_of([](Stateful& m) { return m.plain = m.plain * 2; }),
                       {"refused", "a member of the module", "aten::mul"}));
  EXPECT_TRUE(mentions(outcome_of([](Stateful& m) { return m.plain.add_(1).clone(); }),
                       {"refused", "unregistered tensor with aten::add_"}));
  EXPECT_TRUE(mentions(outcome_of([](Stateful& m) { return m.listed[0] = m.listed[0] * 2; }),
                       {"refused", "buffer \"listed\""}));
  EXPECT_TRUE(mentions(outcome_of([](Stateful& m) { return m.view.add_(1).clone(); }),
                       {"refused", "buffer \"viewed\"", "take the view inside forward"}));
}

TEST(CopyCheck, CachesAndScratchSpacePassAndDoubtfulStateIsReported) {
  EXPECT_EQ(outcome_of([](Stateful& m) { return m.plain.fill_(3).clone(); }), "");
  EXPECT_EQ(outcome_of([](Stateful& m) { return m.plain = m.weight.norm(); }), "");
  EXPECT_EQ(outcome_of([](Stateful& m) {
              return std::exchange(m.calls, 1) == 0 ? m.plain = torch::full({1}, 2) : m.plain;
            }),
            "");
  EXPECT_TRUE(mentions(outcome_of([](Stateful& m) { return m.plain * (++m.calls > 100); }),
                       {"DetDDP: a forward changes a member of the module", "register_buffer"}));
  EXPECT_TRUE(mentions(outcome_of([](Stateful& m) { return m.plain * std::random_device()(); }),
                       {"two trial runs", "aten::mul", "current_generator"}));
}

struct WeightNormed : nn::Module {
  at::Tensor forward(const at::Tensor& x) {
    layer->weight = direction / direction.norm();
    return layer(x);
  }

  nn::Linear layer = register_module("layer", nn::Linear(kFeatures, kFeatures));
  at::Tensor direction = register_parameter("direction", torch::randn({kFeatures, kFeatures}));
};

TEST(CopyCheck, WeightNormTrainsWhileTheLoopSamplesFromTheModule) {
  Notices notices;
  const Job job(notices.of(layout(4, 2)));
  const auto make = [] { return std::make_shared<WeightNormed>(); };
  const auto plain = twin_from(make);
  DetDDP ddp(job, make);
  for (int round = 0; round < 3; ++round) {
    EXPECT_TRUE(trains_like(job, ddp, plain, 1));
    ddp.module()->forward(torch::ones({1, kFeatures}));
  }
  EXPECT_EQ(notices.text, "");
}

struct WithTeacher : nn::Module {
  WithTeacher() { teacher->weight.set_requires_grad(false); }
  at::Tensor forward(const at::Tensor& x) {
    teacher->weight.data().lerp_(student->weight.detach(), 0.25);
    teacher->bias.set_data(teacher->bias.lerp(student->bias, 0.25).detach());
    return student(x) - teacher(x);
  }

  nn::Linear student = register_module("student", nn::Linear(kFeatures, kFeatures));
  nn::Linear teacher = register_module("teacher", nn::Linear(kFeatures, kFeatures));
};

TEST(CopyCheck, AParameterThatForwardWritesIsUpdatedOnceInAStep) {
  std::set<std::string> digests;
  for (const std::int64_t threads : {1, 2, 4}) {
    Notices notices;
    const Job job(notices.of(layout(4, threads)));
    const auto make = [] { return std::make_shared<WithTeacher>(); };
    const auto plain = twin_from(make);
    DetDDP ddp(job, make);
    EXPECT_TRUE(trains_like(job, ddp, plain));
    EXPECT_TRUE(close_to(ddp.module()->teacher->weight, plain->teacher->weight, 1e-5));
    EXPECT_TRUE(close_to(ddp.module()->teacher->bias, plain->teacher->bias, 1e-5));
    EXPECT_EQ(notices.text, "");
    digests.insert(digest(*ddp.module()));
  }
  EXPECT_EQ(digests.size(), 1);
}

}  // namespace
}  // namespace detddp::test
