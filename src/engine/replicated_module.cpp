#include "engine/replicated_module.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>
#include <detddp/random_scope.h>

#include <exception>
#include <iostream>
#include <utility>

#include "support/dense.h"
#include "support/error.h"

namespace detddp::detail {

std::shared_ptr<ReplicatedModule> ReplicatedModule::wrap(std::shared_ptr<Runtime> runtime,
                                                         std::unique_ptr<ModuleAdapter> module,
                                                         const ModuleOptions& options,
                                                         const Generator& stream) {
  // Not make_shared, since the constructor is private.
  std::shared_ptr<ReplicatedModule> wrapped(
      new ReplicatedModule(std::move(runtime), std::move(module), options));
  wrapped->entry_->owner = wrapped;
  wrapped->broadcast_weights();
  wrapped->make_copies(stream);
  for (std::size_t parameter = 0; parameter < wrapped->originals_->parameters().size();
       ++parameter) {
    if (wrapped->buffer_sync_.rules().of(wrapped->originals_->parameters()[parameter])) {
      wrapped->allow_writes(parameter);
    }
  }
  if (options.check_copies && wrapped->has_copies()) {
    const ModuleAdapter& original = *wrapped->module_;
    wrapped->changes_.emplace(
        original,
        original.has_user_code() || original.holds_other_parameters(wrapped->copy(0, 0).module()),
        options.is_from_factory);
  }
  if (Trace* trace = wrapped->runtime_->diagnostics().trace()) {
    trace->add_facts("recipe", "model " + wrapped->name(), wrapped->originals_->fields());
  }
  return wrapped;
}

std::shared_ptr<ReplicatedModule> ReplicatedModule::find(const RngRegistry& registry,
                                                         const std::string& name) {
  const auto entry = registry.find({"model", name});
  if (!entry) {
    fail("DetDDP: another process used the model \"", name,
         "\", which this one no longer has; keep it alive in every process");
  }
  return std::static_pointer_cast<ReplicatedModule>(entry->owner.lock());
}

ReplicatedModule::ReplicatedModule(std::shared_ptr<Runtime> runtime,
                                   std::unique_ptr<ModuleAdapter> module,
                                   const ModuleOptions& options)
    : runtime_(std::move(runtime)),
      module_(std::move(module)),
      gathers_(options.gathers),
      originals_(std::make_shared<ParameterSet>(*module_, runtime_->dist().device())),
      entry_(runtime_->rng().add("model", options.name)),
      broadcast_(*originals_, runtime_->dist().devices()),
      gradient_sync_(*originals_, name(), runtime_->dist(), runtime_->options().bucket_bytes()),
      buffer_sync_(*originals_, name(), *runtime_,
                   CombineRules(*module_, *originals_, options.combine)) {}

ReplicatedModule::~ReplicatedModule() {
  if (runtime_->has_ended() || std::uncaught_exceptions() > 0) {
    return;
  }
  try {
    trace_end();
  } catch (const std::exception& error) {
    std::cerr << "detddp: " << error.what() << '\n';
  }
}

void ReplicatedModule::broadcast_weights() {
  ProcessGroup& group = runtime_->process_group();
  if (group.alone()) {
    return;
  }
  Fields fields = originals_->fields();
  fields.push_back({"the rules to combine", buffer_sync_.rules().describe()});
  // Without the main stream's position, which another model would move, and be blamed for.
  group.compare({concat("DetDDP of model \"", name(), "\"")}, fields,
                "build the same model in every process");
  for (const UniqueTensors* list : {&originals_->parameters(), &originals_->buffers()}) {
    for (const NamedTensor& named : *list) {
      const at::Tensor data = named.tensor.variable_data();
      const at::Tensor dense =
          data.is_cpu() && data.is_non_overlapping_and_dense() ? data : row_major(data);
      group.broadcast(elements<std::byte>(dense), 0);
      if (!dense.is_same(data) && !same_bits(dense, data)) {
        data.copy_(dense);
      }
    }
  }
}

// Even a single thread gets a copy, so that a copy's quirks are the same on every layout.
void ReplicatedModule::make_copies(const Generator& stream) {
  const DistContext& dist = runtime_->dist();
  broadcast_.refresh();
  const std::vector<DeviceParameters>& by_device = broadcast_.by_device();
  original_ = std::make_unique<ModuleReplica>(*module_, *originals_, by_device.front(), nullptr);
  const std::int64_t devices = std::ssize(by_device);
  const std::int64_t per_device = has_collectives() ? dist.ranks_by_device().front().size()
                                                    : runtime_->workers().concurrency() / devices;
  ModuleAdapter::Replication replication;
  while (std::ssize(copies_) < per_device * devices) {
    const RandomScope scope{Generator(stream)};
    const DeviceParameters& values = by_device[copies_.size() / per_device];
    // So that a factory's tensors "on the GPU" land on this one.
    const c10::DeviceGuard guard(values.device);
    replication = module_->replicate(values.device);
    if (!replication.copy) {
      break;
    }
    copies_.push_back(std::make_unique<ModuleReplica>(*module_, *originals_, values,
                                                      std::move(replication.copy)));
  }
  if (!replication.obstacle.empty()) {
    run_in_turn(replication.obstacle, replication.remedy, /*is_news=*/per_device > 1);
  }
}

bool ReplicatedModule::can_run_in_turn() const {
  const auto& topology = runtime_->dist().topology();
  return broadcast_.by_device().size() == 1 &&
         (!has_collectives() || topology.replicas() <= topology.size());
}

void ReplicatedModule::run_in_turn(const std::string& obstacle, const std::string& remedy,
                                   bool is_news) {
  const auto problem = [&](const std::string& consequence) {
    return concat("DetDDP: ", obstacle, ", ", consequence, "; ", remedy);
  };
  if (!can_run_in_turn()) {
    fail(problem(broadcast_.by_device().size() > 1 ? "and each GPU needs a copy"
                                                   : concat("and ", gathers_ ? "a gather" : "Sync",
                                                            " needs a copy for each replica")));
  }
  if (is_news) {
    runtime_->diagnostics().notify("copies of " + name(),
                                   problem("so its replicas run in turn on one thread"));
  }
  copies_.clear();
}

void ReplicatedModule::allow_writes(std::size_t parameter) {
  original_->allow_writes(parameter);
  for (const auto& copy : copies_) {
    copy->allow_writes(parameter);
  }
}

void ReplicatedModule::adopt_assigned_buffers() {
  for (const auto& [position, value] : module_->take_assigned_buffers()) {
    const c10::InferenceMode outside_inference_mode(false);
    const NamedTensor& buffer = module_->buffers()[position];
    buffer.tensor.set_data(assignable(value, buffer, originals_->device()));
  }
}

void ReplicatedModule::begin_step(bool eval_mode) {
  module_->check_structure();
  originals_->check_devices();
  adopt_assigned_buffers();
  if (eval_mode && module_->has_user_code()) {
    accept([&] { eval_mode_.emplace(*module_); });
  }
  modes_in_step_ = module_->modes();
  if (eval_mode && !eval_mode_) {
    modes_in_step_.assign(modes_in_step_.size(), false);
  }
  c10::SmallVector<ModuleAdapter*, 16> copies;
  for (const auto& copy : copies_) {
    copies.push_back(&copy->module());
  }
  module_->pass_on_options(copies);
  broadcast_.refresh();
  // Here and not on the workers, since an override of train() may write to the shared weights.
  if (module_->has_user_code()) {
    for (const auto& copy : copies_) {
      if (copy->module().modes() != modes_in_step_) {
        const MemberSnapshot before(copy->module());
        copy->repeat([&](ModuleAdapter& module) { module.set_modes(modes_in_step_); });
        if (changes_) {
          changes_->ignore(before.changes());
        }
      }
    }
  }
}

void ReplicatedModule::end_step() {
  // A replica that failed may have written to its GPU's weights.
  if (std::uncaught_exceptions() == 0) {
    broadcast_.watch();
  }
  if (eval_mode_) {
    accept([&] { eval_mode_.reset(); });
  }
}

void ReplicatedModule::accept(c10::function_ref<void()> change) {
  changes_ ? changes_->accept(change) : change();
}

void ReplicatedModule::for_each_copy(c10::function_ref<void(ModuleAdapter&)> change) {
  const Generator stream = current_generator();
  WriteJournal journal(/*can_undo=*/false);
  accept([&] {
    const OperatorListener::Scope scope(&journal);
    change(*module_);
  });
  adopt_assigned_buffers();
  broadcast_.refresh();
  for (std::size_t index = 0; index < copies_.size(); ++index) {
    const c10::DeviceGuard guard(broadcast_.by_device()[index / copies_per_device()].device);
    copies_[index]->repeat(
        [&](ModuleAdapter& copy) {
          const RandomScope same_draws{Generator(stream)};
          change(copy);
        },
        journal.writes());
  }
}

CallKind ReplicatedModule::kind_of_call(bool eval_mode) const {
  return {!eval_mode && module_->is_training(), at::GradMode::is_enabled()};
}

Generator ReplicatedModule::generator(std::int64_t rank, bool training) const {
  const RngRegistry& registry = runtime_->rng();
  Generator generator = training ? registry.generator("train/" + name(), rank)
                                 : registry.generator("eval/" + name(), rank, position_.steps);
  generator.seek(training ? position_.steps : position_.evaluations);
  return generator;
}

void ReplicatedModule::advance(bool training) {
  position_ = training ? StreamPosition{position_.steps + 1, 0}
                       : StreamPosition{position_.steps, position_.evaluations + 1};
  entry_->has_advanced |= training;
}

void ReplicatedModule::note_backward(const Tensors& gradients) {
  for (std::size_t index = 0; index < history_.size(); ++index) {
    ParameterHistory& history = history_[index];
    history.note_backward(originals_->parameters()[index].tensor,
                          !gradients.empty() && gradients[index].defined());
    // Also a model that is trained only inside another's callbacks.
    entry_->has_advanced |= history.had_gradient || history.was_ever_stepped;
  }
}

void ReplicatedModule::add_processes_to_recipe() {
  Trace* trace = runtime_->diagnostics().trace();
  if (!std::exchange(depends_on_processes_, true) && trace != nullptr) {
    trace->add_facts("recipe", "DetDDP::forward",
                     {{"processes", concat(runtime_->process_group().processes())}});
  }
}

void ReplicatedModule::restore(StreamPosition position, bool depends_on_processes) {
  position_ = position;
  depends_on_processes_ = depends_on_processes;
}

StepTrace ReplicatedModule::start_trace(const char* call, std::int64_t epoch, std::int64_t batch,
                                        const std::optional<StreamPosition>& resumes) const {
  Trace* trace = runtime_->diagnostics().trace();
  if (trace == nullptr) {
    return {};
  }
  const StreamPosition position = resumes.value_or(position_);
  StepTrace step(*trace, {call, name(), static_cast<std::int64_t>(position.steps),
                          static_cast<std::int64_t>(position.evaluations), epoch, batch});
  if (!resumes) {
    step.add_start(runtime_->rng().main().draws(), *originals_);
  }
  return step;
}

}  // namespace detddp::detail
