#pragma once

// Optimizers as people write them, each with its state in another place.

#include <detddp/state_dict.h>
#include <torch/torch.h>

namespace detddp::test {

namespace optim = torch::optim;

/// Visits the parameters that have a gradient, each with its number.
template <typename Update>
at::Tensor for_each_gradient(optim::Optimizer& optimizer, const Update& update) {
  const at::NoGradGuard no_grad;
  std::size_t number = 0;
  for (auto& group : optimizer.param_groups()) {
    for (at::Tensor& parameter : group.params()) {
      if (parameter.grad().defined()) {
        update(number, parameter, group.options().get_lr());
      }
      ++number;
    }
  }
  return {};
}

inline std::vector<at::Tensor> copies_of(const std::vector<at::Tensor>& parameters) {
  std::vector<at::Tensor> copies(parameters.size());
  std::ranges::transform(parameters, copies.begin(),
                         [](auto& each) { return each.detach().clone(); });
  return copies;
}

/// In members, which its `save` writes.
struct SignMomentum : optim::Optimizer {
  explicit SignMomentum(const std::vector<at::Tensor>& parameters)
      : Optimizer(parameters, std::make_unique<optim::SGDOptions>(0.01)),
        momenta(copies_of(parameters)) {}

  at::Tensor step(LossClosure /*closure*/) override {
    return for_each_gradient(*this, [&](std::size_t number, at::Tensor& parameter, double rate) {
      parameter.sub_(momenta[number].lerp_(parameter.grad(), 0.5).sign(), rate);
    });
  }
  void save(torch::serialize::OutputArchive& archive) const override {
    archive.write("momenta", c10::IValue(momenta));
  }
  void load(torch::serialize::InputArchive& archive) override {
    c10::IValue value;
    archive.read("momenta", value);
    momenta = value.toTensorVector();
  }

  std::vector<at::Tensor> momenta;
};

/// In Adam's state and in members.
struct Lookahead : optim::Adam {
  explicit Lookahead(const std::vector<at::Tensor>& parameters)
      : Adam(parameters, 0.01), slow(copies_of(parameters)) {}

  at::Tensor step(LossClosure closure) override {
    Adam::step(closure);
    return for_each_gradient(*this,
                             [&](std::size_t number, at::Tensor& parameter, double /*rate*/) {
                               parameter.copy_(slow[number].lerp_(parameter, 0.3));
                             });
  }
  void save(torch::serialize::OutputArchive& archive) const override {
    Adam::save(archive);
    optim::serialize(archive, "slow", slow);
  }
  void load(torch::serialize::InputArchive& archive) override {
    Adam::load(archive);
    optim::serialize(archive, "slow", slow);
  }

  std::vector<at::Tensor> slow;
};

struct LionOptions : optim::OptimizerCloneableOptions<LionOptions> {
  explicit LionOptions(double first_rate) : rate(first_rate) {}
  double get_lr() const override { return rate; }
  void set_lr(double value) override { rate = value; }
  void serialize(torch::serialize::OutputArchive& archive) const override {
    archive.write("rate", c10::IValue(rate));
  }
  void serialize(torch::serialize::InputArchive& archive) override {
    c10::IValue value;
    archive.read("rate", value);
    rate = value.toDouble();
  }

  double rate;
};

struct LionParamState : optim::OptimizerCloneableParamState<LionParamState> {
  void serialize(torch::serialize::OutputArchive& archive) const override {
    archive.write("momentum", momentum, true);
  }
  void serialize(torch::serialize::InputArchive& archive) override {
    archive.read("momentum", momentum, true);
  }

  at::Tensor momentum;
};

/// In options and per-parameter state of its own types.
struct Lion : optim::Optimizer {
  explicit Lion(const std::vector<at::Tensor>& parameters)
      : Optimizer(parameters, std::make_unique<LionOptions>(0.01)) {}

  at::Tensor step(LossClosure /*closure*/) override {
    return for_each_gradient(
        *this, [&](std::size_t /*number*/, at::Tensor& parameter, double rate) {
          auto& state = state_[parameter.unsafeGetTensorImpl()];
          if (!state) {
            state = std::make_unique<LionParamState>();
          }
          at::Tensor& momentum = dynamic_cast<LionParamState&>(*state).momentum;
          momentum =
              momentum.defined() ? momentum.lerp(parameter.grad(), 0.1) : parameter.grad().clone();
          parameter.sub_(momentum.sign(), rate);
        });
  }
};

/// The same, with the `save` that LibTorch's own have.
struct SavingLion : Lion {
  using Lion::Lion;
  void save(torch::serialize::OutputArchive& archive) const override {
    optim::serialize<LionParamState, LionOptions>(archive, *this);
  }
  void load(torch::serialize::InputArchive& archive) override {
    optim::serialize<LionParamState, LionOptions>(archive, *this);
  }
};

/// In members that nothing saves.
struct Average : optim::SGD {
  explicit Average(const std::vector<at::Tensor>& parameters) : SGD(parameters, 0.1) {}

  at::Tensor step(LossClosure closure) override {
    ++steps;
    for_each_gradient(*this, [&](std::size_t number, at::Tensor& parameter, double /*rate*/) {
      averages.resize(std::max(averages.size(), number + 1));
      at::Tensor& average = averages[number];
      average = average.defined() ? average.lerp(parameter.grad(), 1.0 / steps)
                                  : parameter.grad().clone();
      parameter.grad().copy_(average);
    });
    return SGD::step(closure);
  }

  int steps = 0;
  std::vector<at::Tensor> averages;
};

struct StatefulAverage : Average, Stateful {
  using Average::Average;
  void state_dict(StateDict& state) override {
    state.add(steps, "steps").add(averages, "averages");
  }
};

}  // namespace detddp::test
