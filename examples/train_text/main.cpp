#include <detddp/detddp.h>
#include <fmt/format.h>
#include <torch/torch.h>
#include <utf8.h>

#include "common/training_loop.h"
#include "train_text/gpt.h"
#include "train_text/passages.h"
#include "train_text/text_file.h"

namespace examples {
namespace {

namespace functional = torch::nn::functional;

constexpr GptShape kShape;
constexpr std::size_t kTestEvery = 10;

double learning_rate(std::int64_t step) {
  constexpr double kWarmUp = 50;
  const double progress = static_cast<double>(step + 1) / kWarmUp;
  return 3e-3 * std::min(progress, 1 / std::sqrt(progress));
}

// Shards have different numbers of tokens, so each returns its sum and its count.
detddp::Loss predict(detddp::Replica<Gpt>& replica, const PaddedShard& shard) {
  // A shard of a type of our own arrives on the CPU.
  const auto moved = [&](const torch::Tensor& tensor) {
    return tensor.to(replica.device(), tensor.scalar_type(), /*non_blocking=*/true);
  };
  const torch::Tensor targets = moved(shard.target).flatten();
  const torch::Tensor logits = replica->forward(moved(shard.data)).flatten(0, 1);
  const torch::Tensor loss = functional::cross_entropy(
      logits, targets, functional::CrossEntropyFuncOptions().reduction(torch::kSum));
  replica.record("loss", loss);
  replica.record("correct", logits.argmax(1).eq(targets).sum());
  replica.record("guesses", shard.tokens);
  return detddp::Loss::sum(loss, shard.tokens);
}

// Only one process does this, so it takes a stream of its own.
std::string write_sample(const detddp::Job& job, Gpt& model, std::int64_t bytes) {
  const detddp::RandomScope scope(job.generator("sample"));
  const torch::NoGradGuard no_grad;
  model.eval();
  std::vector<std::int64_t> tokens{'\n'};
  std::string text;
  while (std::ssize(text) < bytes) {
    const torch::Tensor recent = torch::tensor(tokens).slice(0, -kShape.context).to(job.device());
    const torch::Tensor chances = model.forward(recent.unsqueeze(0))[0][-1].softmax(0);
    tokens.push_back(chances.cpu().multinomial(1).item<std::int64_t>());
    // A control character could upset the terminal.
    const bool printable = (tokens.back() >= ' ' && tokens.back() != 0x7F) || tokens.back() == '\n';
    text += printable ? static_cast<char>(tokens.back()) : '?';
  }
  return utf8::replace_invalid(text);
}

void train(const TrainerFlags& flags) {
  const detddp::Job job(flags.job_options());
  const bool generated = flags.data.value_or("generated") == "generated";
  std::string text = generated ? generate_text() : read_text(flags.data.value_or(""));
  const std::vector<std::string_view> passages = cut_into_passages(text, kShape.context);
  if (passages.size() < 2) {
    throw std::runtime_error(
        fmt::format("--data has {} bytes, too few to test on a part of them; give it {} or more",
                    text.size(), kShape.context + 2));
  }
  const auto loader_of = [&](bool training) {
    std::vector<std::string_view> split;
    for (std::size_t index = 0; index < passages.size(); ++index) {
      if ((index % kTestEvery != 1) == training) {
        split.push_back(passages[index]);
      }
    }
    return detddp::make_data_loader(Passages(split),
                                    detddp::DetSampler(job, split.size(), flags.batch,
                                                       detddp::SamplerOptions().shuffle(training)),
                                    detddp::LoaderOptions().workers(flags.workers));
  };
  auto train_loader = loader_of(true);
  auto test_loader = loader_of(false);

  detddp::DetDDP ddp(job, [] { return std::make_shared<Gpt>(kShape); });
  torch::optim::AdamW optimizer(ddp.parameters());

  say(job, fmt::format("data: {} bytes in {} passages from {}", text.size(), passages.size(),
                       generated ? "the generated text" : flags.data.value_or("")));
  const auto evaluate = [&] {
    const detddp::Metrics metrics = ddp.evaluate(
        test_loader.epoch(0), [](auto& replica, auto& shard) { predict(replica, shard); });
    return fmt::format("test loss {:.4f}",
                       (metrics.sum("loss") / metrics.sum("guesses")).item<double>());
  };
  run_epochs(job, flags, ddp, optimizer, train_loader, predict,
             {.data_digest =
                  detddp::digest(torch::from_blob(text.data(), {std::ssize(text)}, torch::kByte)),
              .learning_rate = learning_rate,
              .evaluate = evaluate});
  if (job.process() == 0) {
    say(job, "sample:\n" + write_sample(job, *ddp.module(), flags.sample.value_or(0)));
  }
  say(job, "digest " + detddp::digest(*ddp.module(), optimizer));
}

}  // namespace
}  // namespace examples

int main(int argc, char** argv) {
  return examples::run_trainer(
      argc, argv,
      {.description = "Trains a small GPT on a text's bytes, with the same bits on every layout.",
       .data = "A text file, or by default \"generated\"",
       .models = {"gpt"},
       .batch = 32,
       .sample = 200},
      examples::train);
}
