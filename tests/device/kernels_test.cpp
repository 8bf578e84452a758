#include "device/foreach.h"
#include "device/gpu_test.h"
#include "device/sum.h"
#include "support/fused_optimizers.h"
#include "support/serial_tree.h"

namespace detddp::test {
namespace {

using DeviceKernels = GpuTest;

template <typename Check>
void on_several_grids(const Check& check) {
  if (on_real_gpus()) {
    return check();
  }
  for (const std::uint64_t threads : {1, 7, 256, 5000, 3}) {
    Simulator::instance().grid_threads = threads;
    check();
  }
}

std::vector<at::Tensor> draw_everything(c10::Device device, at::ScalarType type) {
  const RandomScope scope(StreamKey{9});
  const auto options = at::device(device).dtype(type);
  std::vector<at::Tensor> results;
  for (const std::int64_t rows : {1, 3, 1001}) {
    const at::Tensor values = torch::randn({rows, 3}, options).requires_grad_();
    const at::Tensor dropped = torch::dropout(values, 0.3, true);
    dropped.backward(torch::rand({3, rows}, options).t());
    results.insert(
        results.end(),
        {values, dropped, values.grad(), torch::dropout(values.t(), 0.6, true),
         torch::empty({rows, 5}, options).t().uniform_(-2, 3),
         torch::empty({rows}, options).exponential_(2),
         torch::empty({rows}, options).bernoulli_(0.4), torch::rand({rows}, options).bernoulli(),
         torch::randint(200, {rows}, options),
         torch::randint(INT64_MAX, {rows}, options.dtype(at::kLong)),
         torch::randperm(rows, options.dtype(at::kLong)),
         torch::poisson(torch::full({rows}, 4, options)), torch::empty({rows}, options).cauchy_(),
         torch::rrelu(torch::full({rows}, -1, options.dtype(at::kFloat)), 0.1, 0.3, true),
         torch::rand({rows}, options.dtype(at::kFloat)).multinomial(5, true)});
  }
  for (at::Tensor& result : results) {
    EXPECT_EQ(result.device(), device);
    result = result.detach().cpu();
  }
  return results;
}

TEST_F(DeviceKernels, RandomValuesAreTheCpus) {
  for (const at::ScalarType type : {at::kFloat, at::kDouble, at::kHalf, at::kBFloat16}) {
    const std::vector<at::Tensor> expected = draw_everything(at::kCPU, type);
    on_several_grids([&] {
      const std::vector<at::Tensor> results =
          draw_everything(gpu(static_cast<c10::DeviceIndex>(gpu_layouts().back().back())), type);
      for (std::size_t index = 0; index < results.size(); ++index) {
        EXPECT_TRUE(same_bits(results[index], expected[index])) << type << " " << index;
      }
    });
  }
}

TEST_F(DeviceKernels, SumsAreTheSerialTrees) {
  const RandomScope scope(StreamKey{});
  for (std::int64_t replicas = 1; replicas < 70; replicas += 1 + (replicas / 8)) {
    const auto [type, number] = std::array{std::pair(at::kFloat, detail::SumType::Float32),
                                           std::pair(at::kDouble, detail::SumType::Float64),
                                           std::pair(at::kLong, detail::SumType::Int64)}
                                    .at(replicas % 3);
    // From denormal to large.
    const at::Tensor all =
        (torch::randn({replicas, 333}) *
         (torch::rand({replicas, 333}) * 9 + torch::linspace(-100, 20, 333)).exp())
            .to(type);
    std::vector<at::Tensor> values = all.unbind();
    for (std::size_t rank = 1; rank < values.size(); ++rank) {
      values[rank] = current_generator().integer(0, 4) == 0 ? at::Tensor() : values[rank];
    }
    on_several_grids([&, kind = number] {
      const at::Tensor moved = all.to(gpu());
      std::vector<detail::Operand> operands;
      for (std::int64_t rank = 0; rank < replicas; ++rank) {
        if (values[rank].defined()) {
          operands.push_back({rank, static_cast<std::byte*>(moved[rank].data_ptr())});
        }
      }
      detail::sum_on(gpu(), kind, operands, 333, static_cast<std::byte*>(moved.data_ptr()));
      EXPECT_TRUE(same_bits(moved[0].cpu(), serial_tree(values))) << replicas;
    });
  }
}

TEST_F(DeviceKernels, CopiesOfManyTensorsAreLibTorchs) {
  const RandomScope scope(StreamKey{});
  on_several_grids([] {
    // More than one launch takes, at any alignment, and some with a conversion.
    const at::Tensor source = torch::randint(100, {400, 70}).to(gpu(), at::kHalf);
    const at::Tensor target = torch::zeros({400, 72}, at::kHalf).to(gpu());
    const at::Tensor expected = target.cpu();
    std::vector<detail::TensorCopy> copies;
    for (std::int64_t row = 0; row < 400; ++row) {
      const std::int64_t size = current_generator().integer(0, 70);
      const at::Tensor from = source[row].narrow(0, 0, size);
      copies.push_back(
          {row % 9 == 0 ? from.to(at::kFloat) : from, target[row].narrow(0, row % 5 / 4, size)});
      expected[row].narrow(0, row % 5 / 4, size).copy_(from);
    }
    detail::copy_tensors(copies);
    EXPECT_TRUE(same_bits(target.cpu(), expected));
  });
}

TEST_F(DeviceKernels, OptimizerStepsAreTheCpus) {
  const auto digest_of = [](const MakeOptimizer& make, at::ScalarType type,
                            const JobOptions& options) {
    const Job job(options);
    DetDDP ddp(job, [&] { return std::make_shared<Weights>(type); });
    const auto optimizer = make(ddp.parameters());
    // In float16 a second step divides by zero, and which NaN that gives is not fixed.
    for (int step = 0; step < (type == at::kHalf ? 1 : 3); ++step) {
      set_gradients(*ddp.module(), step);
      ddp.step(*optimizer);
    }
    return digest(*ddp.module(), *optimizer);
  };
  for (const at::ScalarType type : {at::kFloat, at::kDouble, at::kHalf, at::kBFloat16}) {
    for (const MakeOptimizer& make : fused_optimizers()) {
      const std::string expected = digest_of(make, type, layout(1, 1));
      EXPECT_EQ(digest_of(make, type, on_gpus(1, {0})), expected) << type;
      EXPECT_NE(digest_of(make, type, layout(1, 1, 2)), expected);
    }
  }
}

TEST_F(DeviceKernels, FusedAttentionDrawsFromTheStreamAndLeavesTheGlobalGeneratorAlone) {
  const Job job(on_gpus(1, {0}));
  const at::Tensor values = torch::linspace(-1, 1, 4096).view({2, 2, 16, 64}).to(gpu(), at::kHalf);
  const auto attend = [&](std::uint64_t rank) {
    const RandomScope scope(StreamKey{.rank = rank});
    return (on_real_gpus() ? torch::scaled_dot_product_attention(values, values, values, {}, 0.5)
                           : std::get<0>(at::_fused_dropout(values, 0.5)))
        .cpu();
  };
  const at::Generator global = at::globalContext().defaultGenerator(gpu());
  const at::Tensor state = global.get_state();
  EXPECT_TRUE(same_bits(attend(0), attend(0)));
  EXPECT_FALSE(same_bits(attend(0), attend(1)));
  EXPECT_TRUE(same_bits(global.get_state(), state));
}

template <typename Layer, typename Options>
void expect_the_cpus_masks(const Options& options) {
  const auto outputs = [&](c10::Device device) {
    const RandomScope scope(StreamKey{});
    Layer layer(Options(options).num_layers(3).dropout(0.5).bidirectional(true).batch_first(true));
    layer->to(device);
    const at::Tensor input = torch::randn({2, 5, 4}, device);
    const auto packed = nn::utils::rnn::pack_padded_sequence(input, torch::tensor({5, 2}), true);
    const auto [output, state] = layer->forward(input);
    {
      const c10::InferenceMode inference;
      layer->eval();
      EXPECT_EQ(std::get<0>(layer->forward(input)).sizes(), output.sizes());
      layer->train();
    }
    at::Tensor last;
    if constexpr (std::is_same_v<Layer, nn::LSTM>) {
      last = std::get<1>(state);
    } else {
      last = state;
    }
    return torch::cat({output.flatten(), last.flatten(),
                       std::get<0>(layer->forward_with_packed_input(packed)).data().flatten()})
        .cpu();
  };
  EXPECT_TRUE(close_to(outputs(gpu()), outputs(at::kCPU), 5e-3));
}

// The simulator lacks the fused cells of the gated kinds.
TEST_F(DeviceKernels, RecurrentLayersDropWhatTheyDropOnTheCpu) {
  expect_the_cpus_masks<nn::RNN>(nn::RNNOptions(4, 6));
  expect_the_cpus_masks<nn::RNN>(nn::RNNOptions(4, 6).bias(false));
  if (on_real_gpus()) {
    expect_the_cpus_masks<nn::GRU>(nn::GRUOptions(4, 6));
    expect_the_cpus_masks<nn::LSTM>(nn::LSTMOptions(4, 6));
  }
}

}  // namespace
}  // namespace detddp::test
