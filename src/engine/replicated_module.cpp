#include "engine/replicated_module.h"

#include <c10/core/DeviceGuard.h>
#include <detddp/random_scope.h>

#include <exception>
#include <iostream>

#include "engine/step_trace.h"
#include "support/dense.h"
#include "support/error.h"

namespace detddp::detail {

std::shared_ptr<ReplicatedModule> ReplicatedModule::wrap(const std::shared_ptr<Runtime>& job,
                                                         std::unique_ptr<ModuleAdapter> module,
                                                         const ModuleOptions& options,
                                                         const Generator& stream) {
  auto model = std::make_shared<ReplicatedModule>(job, std::move(module), options);
  model->entry_->owner = model;
  model->take_weights_of_process_0();
  model->make_copies(stream);
  if (Trace* trace = job->diagnostics().trace()) {
    trace->add_facts("recipe", "model " + model->name(), model->master_.fields());
  }
  return model;
}

std::shared_ptr<ReplicatedModule> ReplicatedModule::named(Runtime& job, const std::string& name) {
  const std::shared_ptr<RngRegistry::Entry> entry = job.rng().find({"model", name});
  if (!entry) {
    fail("DetDDP: another process used the model \"", name,
         "\", which this one no longer has; keep it alive in every process");
  }
  return std::static_pointer_cast<ReplicatedModule>(entry->owner.lock());
}

ReplicatedModule::ReplicatedModule(std::shared_ptr<Runtime> job,
                                   std::unique_ptr<ModuleAdapter> module,
                                   const ModuleOptions& options)
    : job_(std::move(job)),
      gathers_(options.gathers),
      module_(std::move(module)),
      master_(*module_, job_->dist().device()),
      entry_(job_->rng().add("model", options.name)) {}

ReplicatedModule::~ReplicatedModule() {
  if (job_->diagnostics().trace() == nullptr || job_->has_ended() ||
      std::uncaught_exceptions() > 0) {
    return;
  }
  try {
    StepTrace(*this, "end", {}).write({});
  } catch (const std::exception& error) {
    std::cerr << "detddp: " << error.what() << '\n';
  }
}

void ReplicatedModule::take_weights_of_process_0() {
  ProcessGroup& group = job_->process_group();
  if (group.alone()) {
    return;
  }
  // Without the main stream's position, which another model would move, and be blamed for.
  group.compare({concat("DetDDP of model \"", name(), "\"")}, master_.fields(),
                "build the same model in every process");
  for (const UniqueTensors* list : {&master_.parameters(), &master_.buffers()}) {
    for (const NamedTensor& named : list->tensors) {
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
  for (const c10::Device& device : job_->dist().devices()) {
    mirrors_.emplace_back(master_, device);
  }
  const std::int64_t local_devices = std::ssize(mirrors_);
  const std::int64_t each = replicas_meet() ? job_->dist().ranks_by_device().front().size()
                                            : job_->workers().concurrency() / local_devices;
  const std::int64_t count = each * local_devices;
  ModuleAdapter::Replication replication;
  while (std::ssize(copies_) < count) {
    const RandomScope scope{Generator(stream)};
    const DeviceParameters& mirror = mirrors_[copies_.size() / each];
    // So that a factory's tensors "on the GPU" land on this one.
    const c10::DeviceGuard guard(mirror.device());
    replication = module_->replicate(mirror.device());
    if (!replication.copy) {
      break;
    }
    copies_.push_back(
        std::make_unique<ModuleReplica>(*module_, master_, mirror, std::move(replication.copy)));
  }
  if (std::ssize(copies_) == count) {
    return;
  }

  const std::string problem = "DetDDP: " + replication.obstacle;
  const std::string remedy = "; " + replication.remedy;
  if (replicas_meet() && job_->options().replicas() > job_->process_group().processes()) {
    fail(problem, ", and ", gathers_ ? "a gather" : "Sync", " needs a copy for each replica",
         remedy);
  }
  if (local_devices > 1) {
    fail(problem, ", and each GPU needs a copy", remedy);
  }
  if (count > 1) {
    job_->diagnostics().notify(
        "copies of " + name(),
        concat(problem, ", so its replicas run in turn on one thread", remedy));
  }
  copies_.clear();
  copies_.push_back(std::make_unique<ModuleReplica>(*module_, master_, mirrors_.front(), nullptr));
}

void ReplicatedModule::prepare_call() {
  module_->check_structure();
  master_.check_devices();
  std::ranges::for_each(std::span(mirrors_).subspan(1), &DeviceParameters::refresh);
}

void ReplicatedModule::advance(bool training) {
  position = training ? StreamPosition{position.steps + 1, 0}
                      : StreamPosition{position.steps, position.evaluations + 1};
  entry_->has_advanced |= training;
}

Generator ReplicatedModule::generator(std::int64_t rank, bool training) const {
  Generator generator = training ? job_->rng().generator("train/" + name(), rank)
                                 : job_->rng().generator("eval/" + name(), rank, position.steps);
  generator.seek(training ? position.steps : position.evaluations);
  return generator;
}

}  // namespace detddp::detail
