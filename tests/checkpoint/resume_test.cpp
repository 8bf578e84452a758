#include "support/checks.h"
#include "support/models.h"
#include "support/programs.h"

namespace detddp::test {
namespace {

namespace optim = torch::optim;
using torch::data::transforms::Stack;

struct Noise : torch::data::Dataset<Noise> {
  explicit Noise(bool random) : is_random(random) {}

  Example get(std::size_t index) override {
    const auto number = static_cast<std::int64_t>(index);
    const at::Tensor data =
        is_random ? torch::randn({kFeatures}) : (torch::arange(kFeatures) * number).sin();
    return {data, torch::tensor(number % kClasses)};
  }
  std::optional<std::size_t> size() const override { return 40; }

  bool is_random;
};

// Dropout in an LSTM, batchnorm, a channels-last weight, and a layer that is never used.
struct Mixed : nn::Module {
  Mixed() {
    convolution->weight.set_data(convolution->weight.to(torch::MemoryFormat::ChannelsLast));
  }

  at::Tensor forward(const at::Tensor& input) {
    const at::Tensor maps = norm(convolution(input.view({-1, 3, 2, 1})));
    return std::get<0>(lstm(maps.flatten(2).permute({2, 0, 1}))).mean(0);
  }

  nn::Conv2d convolution =
      register_module("convolution", nn::Conv2d(nn::Conv2dOptions(3, 5, 3).padding(1)));
  nn::BatchNorm2d norm = register_module("norm", nn::BatchNorm2d(5));
  nn::LSTM lstm =
      register_module("lstm", nn::LSTM(nn::LSTMOptions(5, kClasses).num_layers(2).dropout(0.5)));
  nn::Linear unused = register_module("unused", nn::Linear(2, 2));
};

std::shared_ptr<Mixed> mixed() { return std::make_shared<Mixed>(); }

using Groups = std::vector<optim::OptimizerParamGroup>;
using MakeOptimizer = std::function<std::unique_ptr<optim::Optimizer>(const Groups&)>;

template <typename Optimizer, typename Options>
MakeOptimizer with(const Options& options) {
  return [=](const Groups& groups) { return std::make_unique<Optimizer>(groups, options); };
}

// Goes on from the file, if there is one, up to step `until`, and returns the file's new bytes.
std::string train(const std::filesystem::path& file, std::uint64_t until, std::int64_t threads,
                  const MakeOptimizer& make) {
  const Job job(layout(3, threads));
  DetDDP ddp(job, mixed);
  const std::vector<at::Tensor> all = ddp.parameters();
  const auto optimizer =
      make({std::vector(all.begin(), all.begin() + 3), std::vector(all.begin() + 3, all.end())});
  auto loader = make_data_loader(Noise(true).map(Stack<>()), DetSampler(job, 40, 12),
                                 LoaderOptions().workers(threads - 1));
  double noise = 0;
  Checkpoint checkpoint(job);
  checkpoint.add(ddp).add(*optimizer).add(loader).add(noise, "noise").resume(file);

  for (std::int64_t epoch = loader.position().epoch; ddp.steps() < until; ++epoch) {
    for (auto& batch : loader.epoch(epoch)) {
      optimizer->zero_grad();
      ddp.forward_backward(batch, kClassify);
      optimizer->step();
      noise += torch::rand({}).item<double>();
      if (ddp.steps() == until) {
        break;
      }
    }
    if (loader.position().epoch > epoch) {
      auto& options = optimizer->param_groups().back().options();
      options.set_lr(options.get_lr() * 0.7);
      ddp.evaluate(loader.epoch(0), [](auto& replica, auto& shard) { kClassify(replica, shard); });
    }
  }
  checkpoint.save(file);
  return read_file(file);
}

TEST(Resume, AnyStepOnAnotherLayoutEndsWithTheUnbrokenRunsFile) {
  const std::vector<MakeOptimizer> optimizers = {
      with<optim::SGD>(optim::SGDOptions(0.1).momentum(0.9)),
      with<optim::Adam>(optim::AdamOptions().amsgrad(true)),
      with<optim::AdamW>(optim::AdamWOptions()),
      with<optim::RMSprop>(optim::RMSpropOptions().centered(true).momentum(0.5)),
      with<optim::Adagrad>(optim::AdagradOptions().lr_decay(0.1))};
  for (const MakeOptimizer& make : optimizers) {
    const ScratchFolder folder;
    const std::string unbroken = train(folder.path() / "unbroken", 10, 1, make);
    for (const std::uint64_t step : {0, 1, 4, 5, 8}) {
      EXPECT_TRUE(train(folder.path() / "broken", step, 2 + static_cast<std::int64_t>(step % 2),
                        make) != unbroken);
    }
    EXPECT_TRUE(train(folder.path() / "broken", 10, 3, make) == unbroken);
  }
}

TEST(Resume, TheStockLoaderGoesOnFromWhatWasConsumedNotPrefetched) {
  const auto train_until = [](const std::filesystem::path& file, std::uint64_t until,
                              std::size_t workers) {
    const Job job(layout(3, 2));
    DetDDP ddp(job, mixed);
    optim::Adam optimizer(ddp.parameters());
    DetSampler sampler(job, 40, 7);
    const auto loader = torch::data::make_data_loader(
        Noise(false).map(Stack<>()), sampler, torch::data::DataLoaderOptions(7).workers(workers));
    Checkpoint checkpoint(job);
    checkpoint.add(ddp).add(optimizer).add(sampler, *loader).resume(file);
    for (std::int64_t epoch = sampler.epoch();; ++epoch) {
      sampler.set_epoch(epoch);
      for (const Example& batch : *loader) {
        optimizer.zero_grad();
        nn::functional::cross_entropy(ddp.forward(batch.data), batch.target).backward();
        optimizer.step();
        if (ddp.steps() == until) {
          checkpoint.save(file);
          return read_file(file);
        }
      }
    }
  };
  const ScratchFolder folder;
  const std::string unbroken = train_until(folder.path() / "unbroken", 20, 0);
  for (const std::uint64_t step : {1, 5, 6, 7, 11, 12, 14}) {
    EXPECT_TRUE(train_until(folder.path() / "broken", step, step % 5) != unbroken);
  }
  EXPECT_TRUE(train_until(folder.path() / "broken", 20, 4) == unbroken);
}

TEST(Resume, TwoModelsLbfgsSparseStateAndOwnValuesReturn) {
  const auto train_until = [](const std::filesystem::path& file, std::int64_t until) {
    const Job job(layout(3, 2));
    DetDDP dense(job, plain_net);
    DetDDP sparse(job, nn::Embedding(nn::EmbeddingOptions(9, kClasses).sparse(true)));
    const nn::Sequential average = plain_net();
    optim::LBFGS lbfgs(dense.parameters(), optim::LBFGSOptions(0.3).max_iter(3));
    optim::SGD sgd(sparse.parameters(), optim::SGDOptions(0.1).momentum(0.9));
    std::int64_t step = 0;
    std::string log;
    at::Tensor last;
    Generator own = job.generator("own");
    Checkpoint checkpoint(job);
    checkpoint.add(dense, "dense")
        .add(sparse, "sparse")
        .add(*average.ptr(), "average")
        .add(lbfgs, "dense")
        .add(sgd, "sparse");
    checkpoint.add(step, "step").add(log, "log").add(last, "last").add(own, "own").resume(file);

    for (; step < until; ++step) {
      const Example whole = random_examples(12);
      last = lbfgs.step([&] {
        lbfgs.zero_grad();
        return dense.forward_backward(scatter(job, whole.data, whole.target), kClassify);
      }) + (last.defined() ? last : torch::zeros({}));
      sgd.zero_grad();
      sparse.forward_backward(scatter(job, whole.target * 2, whole.target), kClassify);
      sgd.step();
      average->parameters().front().detach().lerp_(dense.parameters().front().detach(), 0.1);
      log += static_cast<char>(own());
    }
    checkpoint.save(file);
    return read_file(file);
  };
  const ScratchFolder folder;
  const std::string unbroken = train_until(folder.path() / "unbroken", 4);
  EXPECT_TRUE(train_until(folder.path() / "broken", 0) != unbroken);
  EXPECT_TRUE(train_until(folder.path() / "broken", 2) != unbroken);
  EXPECT_TRUE(train_until(folder.path() / "broken", 4) == unbroken);
}

TEST(Resume, ALoopThatIgnoresTheRestoredEpochIsRefused) {
  const ScratchFolder folder;
  const Job job(layout(3, 1));
  auto loader = make_data_loader(Noise(true), DetSampler(job, 40, 12));
  Checkpoint checkpoint(job);
  loader.epoch(2).next();
  checkpoint.add(loader).save(folder.path() / "file");
  checkpoint.load(folder.path() / "file");
  EXPECT_EQ(loader.position(), (DataPosition{2, 1}));
  EXPECT_TRUE(refused([&] { loader.epoch(0).next(); }, {"restored epoch 2", "position().epoch"}));
  EXPECT_TRUE(refused([&] { loader.epoch(3).next(); }, {"restored epoch 2"}));
  EXPECT_TRUE(loader.epoch(0, 0).next());

  loader.seek({7, 0});
  checkpoint.save(folder.path() / "file");
  loader.seek({});
  checkpoint.load(folder.path() / "file");
  EXPECT_EQ(loader.position(), (DataPosition{7, 0}));

  DetSampler sampler(job, 40, 12);
  const auto stock = torch::data::make_data_loader(Noise(false), sampler, 12);
  Checkpoint other(job);
  sampler.seek(2, 1);
  other.add(sampler, *stock).add(loader, "ours").save(folder.path() / "file");
  other.load(folder.path() / "file");
  EXPECT_TRUE(refused([&] { sampler.set_epoch(0); }, {"restored epoch 2", "sampler.epoch()"}));
}

TEST(Resume, AForgottenPartAndADrawAfterResumingAreReported) {
  const ScratchFolder folder;
  std::string notices;
  const Job job(layout(3, 1).on_notice([&](const std::string& notice) { notices += notice; }));
  DetDDP ddp(job, plain_net);
  auto loader = make_data_loader(Noise(true).map(Stack<>()), DetSampler(job, 40, 12));
  ddp.forward_backward(loader.epoch(0).next().value_or(Batch<Example>()), kClassify);
  Checkpoint checkpoint(job);
  checkpoint.add(ddp).save(folder.path() / "file");
  EXPECT_TRUE(mentions(notices, {"the loader \"0\" was not added", "an optimizer was not added"}));

  const at::Tensor table = torch::ones({2, 2});
  at::Tensor column = table.select(1, 0);
  checkpoint.add(loader).add(column, "column").save(folder.path() / "file");
  table.zero_();
  checkpoint.load(folder.path() / "file");
  EXPECT_EQ(table.sum().item<int>(), 2);
  torch::rand({1});
  loader.epoch(0).next();
  EXPECT_TRUE(mentions(notices, {"resume last"}));
}

}  // namespace
}  // namespace detddp::test
