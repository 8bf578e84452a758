// A user's program, for tests that need real processes: `test_worker SCENARIO [ARGUMENT]`.
// Every process prints its result. FAULTY_PROCESS names the one that misbehaves.

#include <unistd.h>
#include <torch/csrc/distributed/c10d/FileStore.hpp>

#include <csignal>
#include <iostream>

#include "distributed/gloo_backend.h"
#include "support/checks.h"
#include "support/error.h"
#include "support/models.h"
#include "support/serial_tree.h"
#include "support/variables.h"

namespace detddp::test {
namespace {

constexpr std::int64_t kReplicas = 7;

void require(bool holds, const char* what) {
  if (!holds) {
    detail::fail("wrong: ", what);
  }
}

std::string train(const std::string& policy) {
  const std::map<std::string, BatchNormPolicy> policies = {
      {"average", BatchNormPolicy::Average},
      {"broadcast", BatchNormPolicy::Broadcast},
      {"sync", BatchNormPolicy::Sync}};
  return train_noisy_net(Job(JobOptions(1, kReplicas).batchnorm(policies.at(policy))), 1);
}

std::string train_with_own_store(const std::string& file) {
  const Rendezvous rendezvous{c10::make_intrusive<c10d::FileStore>(file, -1),
                              detail::integer_variable("ME", 0, 1).value_or(0), 2};
  return train_noisy_net(Job(JobOptions(1, kReplicas).rendezvous(rendezvous)), 1);
}

std::string train_with_own_backend(const std::string& file) {
  const auto backend =
      detail::make_gloo_backend({c10::make_intrusive<c10d::FileStore>(file, -1),
                                 detail::integer_variable("ME", 0, 1).value_or(0), 2},
                                /*on_one_host=*/true, std::chrono::minutes(1));
  const auto train = [&] {
    const Job job(JobOptions(1, kReplicas).backend(backend));
    require(job.processes() == 2, "the number of processes");
    return train_noisy_net(job, 1);
  };
  std::string digest = train();
  require(static_cast<bool>(refused(train, {"earlier Job", "connect a new one"})),
          "the refusal of a used backend");
  return digest;
}

// The first incarnation loses its last process, once all have met.
std::string train_after_a_restart(const std::string& policy) {
  if (detail::variable("TORCHELASTIC_RESTART_COUNT") == "0") {
    const Job job(JobOptions(1, kReplicas));
    if (job.process() + 1 == job.processes()) {
      std::raise(SIGKILL);
    }
    barrier(job);
  }
  return train(policy);
}

// The last batch leaves the last ranks without samples.
std::string gathers(const std::string& /*argument*/) {
  const Job job(JobOptions(1, kReplicas).batchnorm(BatchNormPolicy::Sync));
  DetDDP ddp(job, noisy_net, DetDDPOptions().gathers(true));
  torch::optim::AdamW optimizer(ddp.parameters());
  for (const std::int64_t size : {20, 20, 3}) {
    const auto [data, target] = random_examples(size);
    optimizer.zero_grad();
    ddp.forward_backward(scatter(job, data, target), [](auto& replica, const Example& shard) {
      const at::Tensor own = replica->forward(shard.data);
      const at::Tensor all = replica.gather(own);
      return (own.mm(all.t()) * replica.gather(shard.target)).logsumexp(1).mean();
    });
    ddp.step(optimizer);
  }
  return digest(*ddp.module(), optimizer);
}

std::string collectives(const std::string& /*argument*/) {
  const Job job(JobOptions(1, kReplicas).bucket_bytes(4096));
  std::vector<at::Tensor> all =
      (torch::randn({kReplicas, 5000}) * torch::randn({kReplicas, 5000}).exp()).unbind();
  all[4] = at::Tensor();
  std::vector<at::Tensor> ragged(kReplicas);
  for (std::int64_t rank = 1; rank < kReplicas; ++rank) {
    ragged[rank] = torch::randint(9, {rank - 1, 2}, rank % 2 == 0 ? torch::kLong : torch::kHalf);
  }
  const auto own = [&](at::TensorList values) {
    return values.slice(job.local_ranks().begin, job.local_ranks().size());
  };

  require(same_bits(sum(job, own(all)), serial_tree(all)), "sum");
  require(same_bits(mean(job, own(all)), serial_tree(all) * (1.0 / 6)), "mean");
  require(digest(all_gather(job, own(ragged))) == digest(ragged), "all_gather");
  for (std::int64_t rank = 0; rank < kReplicas; ++rank) {
    require(
        same_bits(broadcast(job, job.local_ranks().contains(rank) ? all[rank] : at::Tensor(), rank),
                  all[rank]),
        "broadcast");
  }
  require(refused([&] { sum(job, job.process() == 0 ? at::TensorList() : own(all)); },
                  {"process 0 passed 0 tensors"}),
          "bad arguments");
  barrier(job);
  return "right";
}

// Weights from outside the job, sparse gradients, a second model that one rank uses, counts,
// accumulation, and a failure that every process catches.
std::string irregular(const std::string& /*argument*/) {
  torch::manual_seed(detail::integer_variable("RANK", 0, kReplicas).value_or(0));
  const nn::Sequential model(nn::Embedding(nn::EmbeddingOptions(30, kFeatures).sparse(true)),
                             nn::Linear(kFeatures, kClasses));
  const Job job(JobOptions(1, kReplicas).bucket_bytes(1024));
  DetDDP ddp(job, model);
  const DetDDP extra(job, noisy_net);
  const auto batch_of = [&](std::int64_t size) {
    const at::Tensor tokens = torch::randint(30, {size}, torch::kLong);
    return scatter(job, tokens, tokens % kClasses);
  };
  const auto loss_of = [&](auto& replica, const Example& shard) {
    at::Tensor loss = kClassify(replica, shard);
    if (replica.rank() == 5) {
      loss = loss + replica.local(extra)->forward(torch::randn({4, kFeatures})).mean();
    }
    return Loss::mean(loss, replica.rank());
  };
  require(refused(
              [&] {
                ddp.forward_backward(batch_of(9), [&](auto& replica, const Example& shard) {
                  TORCH_CHECK(replica.rank() != 4 && replica.rank() != 6, "no luck");
                  return loss_of(replica, shard);
                });
              },
              {"replica 4 failed", "no luck"}),
          "the failure");
  std::vector<at::Tensor> results{ddp.accumulate([&] {
    ddp.forward_backward(batch_of(40), loss_of);
    ddp.forward_backward(batch_of(2), loss_of);
  })};
  for (const auto& parameters : {ddp.parameters(), extra.parameters()}) {
    std::ranges::transform(parameters, std::back_inserter(results),
                           [](const at::Tensor& p) { return p.grad(); });
  }
  return digest(results) + digest(*extra.module());
}

// The stock loader and a plain backward through two wrapped models, against the whole batch.
std::string drop_in(const std::string& /*argument*/) {
  const Job job(JobOptions(1, kReplicas).batchnorm(BatchNormPolicy::Sync));
  const auto front_net = [] { return nn::Sequential(nn::BatchNorm1d(kFeatures), nn::Tanh()); };
  DetDDP front(job, front_net);
  DetDDP back(job, plain_net);
  nn::Sequential front_reference = front_net();
  nn::Sequential back_reference = plain_net();
  copy_state(*back.module(), *back_reference);
  const at::Tensor data = random_examples(17).data;
  const auto loader = torch::data::make_data_loader(
      torch::data::datasets::TensorDataset(data).map(
          torch::data::transforms::Stack<torch::data::TensorExample>()),
      DetSampler(job, 17, 17), 17);
  back.forward(front.forward(loader->begin()->data)).square().mean().backward();
  back_reference->forward(front_reference->forward(data)).square().mean().backward();
  require(same_gradients(*front.module(), *front_reference, 1e-5), "the front's gradients");
  require(same_gradients(*back.module(), *back_reference, 1e-5), "the back's gradients");
  return "right";
}

struct Noise : torch::data::Dataset<Noise> {
  explicit Noise(std::size_t bad) : bad_index(bad) {}

  Example get(std::size_t index) override {
    TORCH_CHECK(index != bad_index, "unreadable");
    return {torch::randn({kFeatures}), torch::tensor(static_cast<std::int64_t>(index) % kClasses)};
  }
  std::optional<std::size_t> size() const override { return 40; }

  std::size_t bad_index;
};

std::string bad_sample(const std::string& /*argument*/) {
  const Job job(JobOptions(1, kReplicas));
  DetDDP ddp(job, plain_net);
  auto loader = make_data_loader(Noise(11).map(torch::data::transforms::Stack<>()),
                                 DetSampler(job, 40, 7, SamplerOptions().shuffle(false)));
  auto epoch = loader.epoch(0);
  ddp.forward_backward(epoch.next().value_or(Batch<Example>()), kClassify);
  require(refused([&] { epoch.next(); }, {"rank 4", "unreadable"}), "the failure");
  for (auto& batch : epoch) {
    ddp.forward_backward(batch, kClassify);
    ddp.forward_backward(
        make_batch(job, 9, [](Range rows) { return random_examples(rows.size()); }), kClassify);
  }
  return digest(ddp.parameters().front().grad());
}

std::string stock(const std::string& tail) {
  const Job job(JobOptions(1, kReplicas));
  DetDDP ddp(job, plain_net);
  const auto loader = torch::data::make_data_loader(
      Noise(99).map(torch::data::transforms::Stack<>()), DetSampler(job, 40, 15),
      torch::data::DataLoaderOptions(15).drop_last(tail == "drop_last"));
  for (int epoch = 0; epoch < 2; ++epoch) {
    for (const Example& batch : *loader) {
      ddp.forward(batch.data).mean().backward();
    }
  }
  return std::to_string(ddp.steps()) + " steps";
}

// The loop draws noise, has a parameter of its own, and compares every sample with every other. The
// last batch has two samples, which leaves processes without any.
std::string global_view(const std::string& seed) {
  const Job job(JobOptions(std::stoul(seed), kReplicas).batchnorm(BatchNormPolicy::Sync));
  const auto whole = DetDDPOptions().global_view(true);
  DetDDP generator(job, [] { return nn::Linear(2, kFeatures); }, whole);
  DetDDP critic(job, noisy_net, whole);
  const at::Tensor temperature = torch::ones({1}, torch::requires_grad());
  torch::optim::Adam optimizer({generator.parameters(), critic.parameters(), {{temperature}}});
  const auto loader = torch::data::make_data_loader(
      Noise(99).map(torch::data::transforms::Stack<>()),
      DetSampler(job, 40, 19, SamplerOptions().global_view(true)), 19);
  for (const Example& batch : *loader) {
    optimizer.zero_grad();
    const at::Tensor fake = generator.forward(torch::randn({batch.data.size(0), 2}));
    const at::Tensor scores = critic.forward(fake).mm(critic.forward(batch.data).t()) / temperature;
    nn::functional::cross_entropy(scores, torch::arange(scores.size(0))).backward();
    optimizer.step();
  }
  return digest(*generator.module()) + digest(*critic.module()) + digest(temperature);
}

// Sums long enough to be split between threads, on one core, where OMP_DYNAMIC allows one thread.
std::string on_one_core(const std::string& intra_op_threads) {
  cpu_set_t one{};
  CPU_SET(sched_getcpu(), &one);
  sched_setaffinity(0, sizeof(one), &one);
  const Job job(layout(3, 3).intra_op_threads(std::stoi(intra_op_threads)));
  DetDDP ddp(job, plain_net);
  const auto [data, target] = random_examples(6);
  const at::Tensor loss = ddp.forward_backward(
      scatter(job, data, target),
      [](auto& r, auto& shard) { return kClassify(r, shard) * torch::randn({1 << 20}).sum(); });
  return digest(loss) + digest(torch::randn({1 << 20}).sum());
}

// Leaves a child behind that lives until the test has ended.
void start_helper(bool executes) {
  const std::string test = std::to_string(getppid());
  const std::string wait = "while kill -0 " + test + "; do sleep 1; done 2>/dev/null";
  // NOLINTBEGIN(bugprone-command-processor): a user's helper is what is tested.
  if (executes) {
    require(std::system((wait + " &").c_str()) == 0, "the helper's start");
  } else if (fork() == 0) {
    _exit(std::system(wait.c_str()));
  }
  // NOLINTEND(bugprone-command-processor)
}

std::string fault(const std::string& kind) {
  const bool faulty = detail::variable("RANK") == detail::variable("FAULTY_PROCESS");
  const auto is = [&](const char* name) { return faulty && kind == name; };
  const Job job(
      JobOptions(is("seed") ? 2 : 1, is("replicas") ? 5 : kReplicas)
          .batchnorm(kind.ends_with("sync") ? BatchNormPolicy::Sync : BatchNormPolicy::Average));
  const DetSampler sampler(job, is("size") ? 99 : 100, 10);
  DetDDP ddp(job, is("model") ? plain_net : noisy_net);
  ddp.parameters().front().set_requires_grad(!is("freeze"));
  for (int step = 0; step < 4; ++step) {
    const auto strikes = [&](const char* name) { return step == 2 && is(name); };
    if (strikes("leave")) {
      break;
    }
    if (strikes("die-after-exec") || strikes("die-after-fork")) {
      start_helper(kind.ends_with("exec"));
      std::raise(SIGKILL);
    }
    TORCH_CHECK(!strikes("throw"), "no luck");
    if (strikes("barrier")) {
      barrier(job);
    }
    if (strikes("edit")) {
      ddp.parameters().back().detach().add_(1);
    }
    if (strikes("draw")) {
      torch::rand({1});
    }
    const auto [data, target] = random_examples(20);
    ddp.forward_backward(scatter(job, data, target), [&](auto& replica, const Example& shard) {
      if (strikes("die") || strikes("die-sync") || strikes("stall")) {
        std::raise(strikes("stall") ? SIGSTOP : SIGKILL);
      }
      return strikes("skip-sync") ? replica->parameters().front().sum() : kClassify(replica, shard);
    });
  }
  return "finished";
}

}  // namespace
}  // namespace detddp::test

int main(int argc, char** argv) try {
  namespace test = detddp::test;
  const std::map<std::string, std::string (*)(const std::string&)> scenarios = {
      {"train", test::train},
      {"own-store", test::train_with_own_store},
      {"own-backend", test::train_with_own_backend},
      {"restart", test::train_after_a_restart},
      {"collectives", test::collectives},
      {"gathers", test::gathers},
      {"irregular", test::irregular},
      {"drop-in", test::drop_in},
      {"bad-sample", test::bad_sample},
      {"stock", test::stock},
      {"global-view", test::global_view},
      {"one-core", test::on_one_core},
      {"fault", test::fault}};
  const std::vector<std::string> arguments(argv, argv + argc);
  std::cout << scenarios.at(arguments.at(1))(arguments.back()) + "\n";
} catch (...) {
  std::cerr << detddp::detail::describe(std::current_exception()) + "\n";
  return 1;
}
