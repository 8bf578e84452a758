// Short training runs at level Portable, whose digests every release must reproduce. It uses the
// public API alone, so that it also builds against the release that recorded them.
//
//   golden_runs digests        prints one line for each run
//   golden_runs write FOLDER   trains, and stores files on the way
//   golden_runs resume FOLDER  finishes that training from the stored files

#include <detddp/detddp.h>
#include <torch/torch.h>

#include <fstream>
#include <iostream>
#include <locale>

#include "support/grouping_locale.h"

namespace detddp::test {
namespace {

namespace nn = torch::nn;
namespace optim = torch::optim;
using Example = torch::data::Example<>;
using Results = std::vector<at::Tensor>;

// Five replicas make an uneven tree. Each epoch's last batch leaves two of them without samples.
constexpr std::int64_t kReplicas = 5;
constexpr std::int64_t kBatch = 17;
constexpr std::size_t kSamples = 54;

JobOptions portable(std::uint64_t seed = 1234) {
  return JobOptions(seed, kReplicas).level(Level::Portable);
}

struct Images : torch::data::Dataset<Images> {
  Example get(std::size_t index) override {
    const auto label = static_cast<std::int64_t>(index % 3);
    return {torch::randn({2, 6, 6}) + label, torch::tensor(label)};
  }
  std::optional<std::size_t> size() const override { return kSamples; }
};

auto images(const Job& job) {
  return make_data_loader(Images().map(torch::data::transforms::Stack<>()),
                          DetSampler(job, kSamples, kBatch));
}

// In statements, since the order in which arguments draw their weights is the compiler's.
nn::Sequential cnn() {
  nn::Sequential net;
  net->push_back(nn::Conv2d(nn::Conv2dOptions(2, 4, 3)));
  net->push_back(nn::BatchNorm2d(4));
  net->push_back(nn::ReLU());
  net->push_back(nn::Flatten());
  net->push_back(nn::Dropout(0.25));
  net->push_back(nn::Linear(64, 3));
  return net;
}

constexpr auto kMeanLoss = [](auto& replica, const Example& shard) {
  return nn::functional::cross_entropy(replica->forward(shard.data), shard.target);
};

constexpr auto kCountedLoss = [](auto& replica, const Example& shard) {
  const at::Tensor counted = shard.target.ne(1);
  const at::Tensor losses = nn::functional::cross_entropy(
      replica->forward(shard.data), shard.target,
      nn::functional::CrossEntropyFuncOptions().reduction(torch::kNone));
  return Loss::sum((losses * counted).sum(), counted.sum().item<std::int64_t>());
};

std::string state_digest(const nn::Module& module, const optim::Optimizer& optimizer,
                         const Results& results) {
  return digest(module, optimizer) + " " + digest(results);
}

// Two epochs of `gradients(ddp, batch)` and `step`, and an evaluation.
template <typename Optimizer = optim::SGD, typename Options = optim::SGDOptions>
std::string train(const JobOptions& options, const auto& gradients, bool fused = false,
                  const Options& settings = optim::SGDOptions(0.05).momentum(0.9),
                  const DetDDPOptions& wrapping = {}) {
  const Job job(options);
  DetDDP ddp(job, cnn, wrapping);
  auto loader = images(job);
  Optimizer optimizer(ddp.parameters(), settings);
  Results results;
  for (std::int64_t epoch = 0; epoch < 2; ++epoch) {
    for (auto& batch : loader.epoch(epoch)) {
      const auto closure = [&] {
        optimizer.zero_grad();
        return results.emplace_back(gradients(ddp, batch));
      };
      if (fused) {
        closure();
        ddp.step(optimizer);
      } else {
        optimizer.step(closure);
      }
    }
  }
  const Metrics metrics = ddp.evaluate(loader.epoch(0), [](auto& replica, const Example& shard) {
    replica.record("loss", kMeanLoss(replica, shard));
    replica.record("noise", torch::rand({2}));
  });
  results.insert(results.end(), {metrics.sum("loss"), metrics.sum("noise")});
  return state_digest(*ddp.module(), optimizer, results);
}

constexpr auto kByMean = [](auto& ddp, auto& batch) {
  return ddp.forward_backward(batch, kMeanLoss);
};
constexpr auto kByCount = [](auto& ddp, auto& batch) {
  return ddp.forward_backward(batch, kCountedLoss);
};
constexpr auto kAccumulated = [](auto& ddp, auto& batch) {
  return ddp.accumulate([&] {
    kByMean(ddp, batch);
    kByCount(ddp, batch);
  });
};
constexpr auto kGathered = [](auto& ddp, auto& batch) {
  return ddp.forward_backward(batch, [](auto& replica, const Example& shard) {
    const at::Tensor own = replica->forward(shard.data);
    return own.mm(replica.gather(own).t()).logsumexp(1).mean();
  });
};

std::string train_drop_in(const JobOptions& options) {
  const Job job(options);
  DetDDP ddp(job, cnn);
  auto loader = torch::data::make_data_loader(
      Images().map(torch::data::transforms::Stack<>()),
      DetSampler(job, kSamples, kBatch, SamplerOptions().tail(Tail::Pad)), kBatch);
  optim::SGD optimizer(ddp.parameters(), optim::SGDOptions(0.05).momentum(0.9));
  Results results;
  for (const auto& batch : *loader) {
    optimizer.zero_grad();
    results.push_back(nn::functional::cross_entropy(ddp.forward(batch.data), batch.target));
    results.back().backward();
    optimizer.step();
  }
  return state_digest(*ddp.module(), optimizer, results);
}

// A sparse embedding in one model, and a second model that the replicas reach with local().
std::string train_sparse_with_second_model() {
  const Job job(portable());
  DetDDP table(job, [] { return nn::Embedding(nn::EmbeddingOptions(11, 4).sparse(true)); });
  DetDDP head(job, [] { return nn::Linear(4, 1); });
  optim::SGD of_table(table.parameters(), 0.1);
  optim::SGD of_head(head.parameters(), 0.1);
  Results results;
  for (int step = 0; step < 4; ++step) {
    of_table.zero_grad();
    of_head.zero_grad();
    const auto batch = make_batch(
        job, kBatch, [](Range rows) { return torch::randint(11, {rows.size(), 3}, torch::kLong); });
    results.push_back(table.forward_backward(batch, [&](auto& replica, const at::Tensor& words) {
      return replica.local(head)->forward(replica->forward(words)).square().mean();
    }));
    of_table.step();
    of_head.step();
  }
  results.push_back(head.parameters().front());
  return state_digest(*table.module(), of_table, results);
}

void print(const std::string& name, const std::string& digests) {
  if (const char* rank = std::getenv("RANK"); rank == nullptr || rank == std::string("0")) {
    std::cout << name + ": " + digests + "\n";
  }
}

template <typename Optimizer, typename Options>
void print_optimizer(const std::string& name, const Options& settings, bool has_fused_step) {
  print(name, train<Optimizer>(portable(), kByMean, /*fused=*/false, settings));
  if (has_fused_step) {
    print(name + ", fused", train<Optimizer>(portable(), kByMean, /*fused=*/true, settings));
  }
}

void print_digests() {
  const std::string processes = std::to_string(Job(portable()).processes());
  for (const auto& [name, policy] :
       {std::pair<std::string, BatchNormPolicy>{"average", BatchNormPolicy::Average},
        {"broadcast", BatchNormPolicy::Broadcast},
        {"sync", BatchNormPolicy::Sync}}) {
    const JobOptions options = portable().batchnorm(policy);
    print("mean loss, " + name, train(options, kByMean));
    print("counted loss, " + name, train(options, kByCount));
    print("accumulation, " + name, train(options, kAccumulated));
    print("gather, " + name, train(options, kGathered, /*fused=*/false, optim::SGDOptions(0.01),
                                   DetDDPOptions().gathers(true)));
    // This form has the number of processes in its recipe.
    print(std::string("drop-in on ").append(processes).append(", ").append(name),
          train_drop_in(options));
  }
  print("mean loss, average, another seed", train(portable(1235), kByMean));
  print("sparse gradients", train_sparse_with_second_model());
  print_optimizer<optim::SGD>(
      "SGD", optim::SGDOptions(0.05).momentum(0.9).nesterov(true).weight_decay(0.01), true);
  print_optimizer<optim::Adam>("Adam", optim::AdamOptions(0.01).weight_decay(0.01), true);
  print_optimizer<optim::AdamW>("AdamW", optim::AdamWOptions(0.01).amsgrad(true), true);
  print_optimizer<optim::RMSprop>("RMSprop", optim::RMSpropOptions(0.01).momentum(0.5), false);
  print_optimizer<optim::Adagrad>("Adagrad", optim::AdagradOptions(0.05), false);
  print_optimizer<optim::LBFGS>("LBFGS", optim::LBFGSOptions(0.1).max_iter(2), false);
}

// Stores its files in the middle of the second epoch, or starts from them.
void train_with_files(const std::filesystem::path& folder, bool resumes) {
  const Job job(portable().on_notice([](const std::string& /*another_machine*/) {}));
  DetDDP ddp(job, cnn);
  auto loader = images(job);
  optim::AdamW optimizer(ddp.parameters(), 0.01);
  Generator noise = job.generator("noise");
  DetSampler sampler(job, 60'000, 1'000);
  Checkpoint checkpoint(job);
  checkpoint.add(ddp).add(optimizer).add(loader);

  const std::string state_file = folder / "generator.bin";
  if (resumes) {
    checkpoint.load(folder / "checkpoint.safetensors");
    std::ifstream file(state_file, std::ios::binary);
    noise =
        Generator::from_state(std::vector<std::uint8_t>(std::istreambuf_iterator<char>(file), {}));
    torch::serialize::InputArchive archive;
    archive.load_from(folder / "sampler.pt");
    sampler.load(archive);
  }
  for (std::int64_t epoch = loader.position().epoch; epoch < 3; ++epoch) {
    for (auto& batch : loader.epoch(epoch)) {
      optimizer.zero_grad();
      kByMean(ddp, batch);
      ddp.step(optimizer);
      const double shift =
          noise.uniform() + torch::rand({}).item<double>() +
          static_cast<double>(sampler.next(1'000).value_or(std::vector<std::size_t>{0}).front()) /
              60'000;
      ddp.parameters().back().detach().add_(shift / 100);
      if (!resumes && ddp.steps() == 6) {
        checkpoint.save(folder / "checkpoint.safetensors");
        std::ofstream file(state_file, std::ios::binary);
        std::ranges::copy(noise.state(), std::ostreambuf_iterator<char>(file));
        torch::serialize::OutputArchive archive;
        sampler.save(archive);
        archive.save_to(folder / "sampler.pt");
      }
    }
  }
  print("stored files", digest(*ddp.module(), optimizer));
}

}  // namespace
}  // namespace detddp::test

int main(int argc, char** argv) try {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  if (arguments.at(arguments.size() - 1) == "--grouping-locale") {
    std::locale::global(detddp::test::grouping_locale());
  }
  if (arguments.at(0) == "digests") {
    detddp::test::print_digests();
  } else {
    detddp::test::train_with_files(arguments.at(1), arguments[0] == "resume");
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
