#include <c10/util/Type.h>
#include <detddp/checkpoint.h>
#include <torch/optim/schedulers/step_lr.h>

#include "checkpoint/job_file.h"
#include "checkpoint/model_part.h"
#include "checkpoint/parts.h"
#include "checkpoint/scheduler_part.h"
#include "data/sampler_state.h"
#include "support/error.h"

namespace detddp {
namespace {

using detail::Archive;
using detail::concat;

std::string label(const char* kind, const std::string& name) {
  return name.empty() ? kind : concat(kind, " ", name);
}

DataPosition serialize_position(Archive& archive, const std::string& key,
                                const detail::Sampling& sampling, DataPosition position) {
  for (const detail::Field& field : sampling.fields()) {
    archive.require(key + "/" + field.name, field.value);
  }
  position = {archive.serialize(key + "/epoch", position.epoch),
              archive.serialize(key + "/batch", position.batch)};
  sampling.check_position(key, position.epoch, position.batch);
  return position;
}

template <typename Stock, typename Scheduler>
auto state_of_scheduler(Scheduler& scheduler, detail::Diagnostics& diagnostics) {
  return [&scheduler, &diagnostics](StateDict& state) {
    detail::add_scheduler(state, scheduler);
    if (auto* stateful = dynamic_cast<Stateful*>(&scheduler)) {
      stateful->state_dict(state);
    } else if (typeid(scheduler) != typeid(Stock)) {
      const std::string type = c10::demangle(typeid(scheduler).name());
      diagnostics.notify("members of " + type,
                         concat("Checkpoint: of ", type,
                                ", only what LibTorch's base class counts is "
                                "saved; if it changes members of its own, a resumed run will have "
                                "other bits, so derive it from detddp::Stateful"));
    }
  };
}

}  // namespace

Checkpoint::Checkpoint(const Job& job)
    : parts_(std::make_unique<Parts>(detail::Runtime::of(job))) {}
Checkpoint::~Checkpoint() = default;
Checkpoint::Checkpoint(Checkpoint&&) noexcept = default;
Checkpoint& Checkpoint::operator=(Checkpoint&&) noexcept = default;

Checkpoint& Checkpoint::add(DetDDPBase& ddp, const std::string& name) {
  for (std::size_t index = 0; detail::ParameterHistory& history : ddp.model_->history()) {
    const at::Tensor& parameter = ddp.model_->originals()->parameters()[index++].tensor;
    history.trainable = history.trainable.value_or(parameter.requires_grad());
  }
  // Before the weights are read, since a buffer's member may have been assigned to since the step.
  parts_->facts.emplace_back(
      [model = ddp.model_](Archive& /*archive*/) { model->adopt_assigned_buffers(); });
  parts_->others.emplace_back([model = ddp.model_, key = label("model", name)](Archive& archive) {
    archive_model(archive, key, *model);
  });
  parts_->members.emplace("model", ddp.model_->name());
  add_module(ddp.master(), name);
  parts_->modules.back().first_shapes = ddp.model_->originals()->first_shapes();
  return *this;
}

Checkpoint& Checkpoint::add(torch::nn::Module& module, const std::string& name) {
  return add_module({std::shared_ptr<void>(), &module}, name);
}

Checkpoint& Checkpoint::add_module(const std::shared_ptr<torch::nn::Module>& module,
                                   const std::string& name) {
  detail::Shapes shapes;
  for (const at::Tensor& buffer : module->buffers()) {
    shapes[buffer.unsafeGetTensorImpl()] = buffer.sizes().vec();
  }
  parts_->modules.push_back({module, name, std::move(shapes)});

  auto layers = module->named_modules("", /*include_self=*/false);
  layers.insert("", module);
  for (const auto& layer : layers) {
    if (auto* stateful = dynamic_cast<Stateful*>(layer->get())) {
      add_state(label("module", name) + (layer.key().empty() ? "" : "/" + layer.key()),
                std::bind_front(&Stateful::state_dict, stateful));
    }
  }
  return *this;
}

Checkpoint& Checkpoint::add(torch::optim::Optimizer& optimizer, const std::string& name) {
  return add_optimizer(optimizer, {}, name);
}

Checkpoint& Checkpoint::add_optimizer(torch::optim::Optimizer& optimizer,
                                      const OptimizerAdapter& adapter, const std::string& name) {
  parts_->optimizers.emplace_back(optimizer, adapter, label("optimizer", name),
                                  parts_->job->diagnostics());
  return *this;
}

Checkpoint& Checkpoint::add(torch::optim::LRScheduler& scheduler, const std::string& name) {
  return add_state(label("scheduler", name),
                   state_of_scheduler<torch::optim::StepLR>(scheduler, parts_->job->diagnostics()));
}

Checkpoint& Checkpoint::add(torch::optim::ReduceLROnPlateauScheduler& scheduler,
                            const std::string& name) {
  return add_state(label("scheduler", name),
                   state_of_scheduler<torch::optim::ReduceLROnPlateauScheduler>(
                       scheduler, parts_->job->diagnostics()));
}

Checkpoint& Checkpoint::add(GradScaler& scaler, const std::string& name) {
  parts_->members.emplace("loss scaler", scaler.name());
  return add_state(label("loss scaler", name), std::bind_front(&GradScaler::state_dict, &scaler));
}

Checkpoint& Checkpoint::add_state(const std::string& key,
                                  std::function<void(StateDict&)> add_values) {
  parts_->others.emplace_back([key, add_values = std::move(add_values)](Archive& archive) {
    StateDict state(archive, key + "/");
    add_values(state);
  });
  return *this;
}

Checkpoint& Checkpoint::add_loader(const std::shared_ptr<detail::LoaderCore>& loader,
                                   const std::string& name) {
  parts_->others.emplace_back([loader, key = label("loader", name)](Archive& archive) {
    archive.require(key + "/stream", loader->name());
    const DataPosition position =
        serialize_position(archive, key, loader->sampling(), loader->position());
    archive.on_commit([loader, position] { loader->restore(position); });
  });
  parts_->members.emplace("loader", loader->name());
  return *this;
}

Checkpoint& Checkpoint::add_sampler(const DetSampler& sampler, std::size_t prefetch,
                                    const std::string& name) {
  const std::shared_ptr<detail::SamplerState>& state = detail::SamplerState::of(sampler);
  parts_->others.emplace_back([state, prefetch, key = label("loader", name)](Archive& archive) {
    const DataPosition position = serialize_position(
        archive, key, state->sampling, state->consumed(static_cast<std::int64_t>(prefetch)));
    archive.on_commit([state, position] { state->seek(position, /*is_restored=*/true); });
  });
  parts_->members.emplace("sampler", state->entry->name);
  return *this;
}

Checkpoint& Checkpoint::require(const std::string& name, const std::string& value) {
  if (detail::Trace* trace = parts_->job->diagnostics().trace()) {
    trace->add_facts("recipe", "program", {{name, value}});
  }
  parts_->facts.emplace_back(
      [key = "recipe/" + name, value](Archive& archive) { archive.require(key, value); });
  return *this;
}

void Checkpoint::save(const std::filesystem::path& file) const { parts_->save(file); }

void Checkpoint::check_writable(const std::filesystem::path& file) const {
  parts_->job->check_caller("Checkpoint::check_writable");
  detail::ProcessGroup& group = parts_->job->process_group();
  detail::together(group, "Checkpoint", [&] {
    if (group.process() == 0) {
      detail::check_writable(detail::place_to_save(file));
    }
  });
}

void Checkpoint::load(const std::filesystem::path& file) {
  parts_->load(file, /*may_be_absent=*/false);
}

// Not an error, since the program may save elsewhere.
bool Checkpoint::resume(const std::filesystem::path& file) {
  const bool resumed = parts_->load(file, /*may_be_absent=*/true);
  try {
    if (parts_->job->process_group().process() == 0) {
      detail::check_writable(detail::place_to_save(file));
    }
  } catch (const Error& error) {
    parts_->job->diagnostics().notify(
        "cannot write " + file.string(),
        concat("Checkpoint::resume: a save to this path will fail: ", error.what()));
  }
  return resumed;
}

}  // namespace detddp
