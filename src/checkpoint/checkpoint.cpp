#include <ATen/MemoryOverlap.h>
#include <ATen/ops/tensor.h>
#include <detddp/checkpoint.h>

#include <functional>
#include <set>
#include <vector>

#include "checkpoint/archive.h"
#include "checkpoint/job_file.h"
#include "checkpoint/optimizer_part.h"
#include "data/sampler_state.h"
#include "engine/replicated_module.h"
#include "optim/optimizer_state.h"
#include "runtime/startup.h"
#include "support/dense.h"
#include "support/error.h"
#include "trace/environment.h"

namespace detddp {
namespace {

using detail::Archive;
using detail::concat;
using detail::Runtime;

std::string label(const char* kind, const std::string& name) {
  return name.empty() ? kind : concat(kind, " ", name);
}

// A tied tensor is stored once, under its first name.
void archive_weights(Archive& archive, const torch::nn::Module& module, const std::string& name,
                     detail::WeightNames& names) {
  for (const auto& tensors : {module.named_parameters(), module.named_buffers()}) {
    for (const auto& named : tensors) {
      const std::string key = name.empty() ? named.key() : name + "." + named.key();
      if (names.emplace(named->unsafeGetTensorImpl(), key).second) {
        archive.weights(key, named.value());
      }
    }
  }
}

void archive_streams(Archive& archive, const std::string& key, detail::ReplicatedModule& model) {
  if (model.accumulation()) {
    detail::fail(
        "it was called inside accumulate, whose gradients it cannot hold; call it between steps");
  }
  archive.require(key + "/stream", model.name());
  const detail::StreamPosition position{
      archive.serialize(key + "/steps", model.position().steps),
      archive.serialize(key + "/evaluations", model.position().evaluations)};
  const std::int64_t processes = model.runtime().process_group().processes();
  const std::int64_t bound_to =
      archive.serialize(key + "/processes", model.depends_on_processes() ? processes : 0);
  if (bound_to != 0 && bound_to != processes) {
    archive.refuse(
        concat("was trained through DetDDP::forward on ", bound_to,
               " processes, whose number is then part of the recipe; resume on as many"));
  }
  archive.on_commit([&model, position, bound_to] { model.restore(position, bound_to != 0); });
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

// Another machine is no reason to refuse, since the run can go on, only not with the same bits.
void archive_environment(Archive& archive, Runtime& job) {
  constexpr std::string_view kPrefix = "environment/";
  auto& values = archive.snapshot().values;
  std::string changes;
  for (const auto& [name, value] :
       detail::environment_fields(job.options().level(), job.dist().device())) {
    const auto [stored, added] = values.emplace(concat(kPrefix, name), value);
    if (!added && stored->second != value) {
      changes +=
          concat(changes.empty() ? "" : ", ", name, " was ", stored->second, " and is ", value);
    }
  }
  if (archive.loading()) {
    std::erase_if(values, [&](const auto& entry) { return entry.first.starts_with(kPrefix); });
  }
  if (!changes.empty() && job.process_group().process() == 0) {
    job.diagnostics().notify("environment",
                             "since the checkpoint was saved, " + changes +
                                 "; from here on the bits may differ from an unbroken run's");
  }
}

std::vector<std::uint8_t> serialize_bytes(Archive& archive, const std::string& key,
                                          const std::vector<std::uint8_t>& bytes) {
  const at::Tensor stored = archive.serialize(key, at::tensor(at::ArrayRef(bytes)));
  if (!stored.defined() || stored.is_sparse() || stored.scalar_type() != at::kByte) {
    archive.refuse(
        concat("has a \"", key, "\" of another type; add it as the type it was saved as"));
  }
  const auto content = detail::elements<const std::uint8_t>(stored);
  return {content.begin(), content.end()};
}

}  // namespace

struct Checkpoint::Parts {
  using Part = std::function<void(Archive&)>;

  std::shared_ptr<Runtime> job;
  std::vector<Part> facts;
  std::vector<std::pair<const torch::nn::Module*, std::string>> modules;
  std::vector<std::pair<torch::optim::Optimizer*, std::string>> optimizers;
  std::vector<Part> others;
  /// The kinds and names of the job's models and loaders that were added.
  std::set<std::pair<std::string, std::string>> members;

  void report_missing() const {
    const auto report = [&](const std::string& what) {
      job->diagnostics().notify(
          "checkpoint lacks " + what,
          "Checkpoint::save: " + what +
              " was not added; if training depends on it, a resumed run will have other bits");
    };
    for (const auto& member : job->rng().advanced()) {
      if (!members.contains(member)) {
        report(concat("the ", member.first, " \"", member.second, '"'));
      } else if (member.first == "model" && optimizers.empty()) {
        report("an optimizer");
      }
    }
  }

  // In the order in which a mismatch is best explained.
  void visit(Archive& archive) const {
    const at::NoGradGuard no_grad;
    for (const detail::Field& field : detail::recipe_fields(job->options())) {
      archive.require("recipe/" + field.name, field.value);
    }
    for (const Part& fact : facts) {
      fact(archive);
    }
    detail::WeightNames names;
    for (const auto& [module, name] : modules) {
      detail::WeightNames own;
      archive_weights(archive, *module, name, own);
      names.merge(own);
    }
    for (const auto& [optimizer, name] : optimizers) {
      archive_optimizer(archive, label("optimizer", name), *optimizer, names);
    }
    Generator& main = job->rng().main();
    archive.on_commit(
        [&main, step = archive.serialize("main stream/step", main.step()),
         draws = archive.serialize("main stream/draws", main.draws())] { main.seek(step, draws); });
    for (const Part& part : others) {
      part(archive);
    }
    archive_environment(archive, *job);
  }

  bool load(const std::filesystem::path& file, bool may_be_absent) const {
    job->check_caller("Checkpoint::load");
    std::optional<detail::Snapshot> snapshot =
        detail::read_together(job->process_group(), file, may_be_absent);
    if (!snapshot) {
      return false;
    }
    Archive archive(std::move(*snapshot), file.string());
    detail::together(job->process_group(), "Checkpoint::load", [&] {
      visit(archive);
      archive.check_all_taken();
    });
    archive.commit();
    if (detail::Trace* trace = job->diagnostics().trace()) {
      trace->add_facts("layout", "checkpoint", {{"loaded", "yes"}});
    }
    return true;
  }

  template <typename Number>
  void add_number(Number& value, const std::string& name) {
    others.emplace_back([&value, key = "value/" + name](Archive& archive) {
      archive.on_commit([&value, stored = archive.serialize(key, value)] { value = stored; });
    });
  }
};

Checkpoint::Checkpoint(const Job& job) : parts_(std::make_unique<Parts>(Runtime::of(job))) {}
Checkpoint::~Checkpoint() = default;
Checkpoint::Checkpoint(Checkpoint&&) noexcept = default;
Checkpoint& Checkpoint::operator=(Checkpoint&&) noexcept = default;

Checkpoint& Checkpoint::add(DetDDPBase& ddp, const std::string& name) {
  parts_->others.emplace_back([model = ddp.model_, key = label("model", name)](Archive& archive) {
    archive_streams(archive, key, *model);
  });
  parts_->members.emplace("model", ddp.model_->name());
  return add(*ddp.master(), name);
}

Checkpoint& Checkpoint::add(torch::nn::Module& module, const std::string& name) {
  parts_->modules.emplace_back(&module, name);
  return *this;
}

Checkpoint& Checkpoint::add(torch::optim::Optimizer& optimizer, const std::string& name) {
  detail::kind_of(optimizer, "Checkpoint::add");
  parts_->optimizers.emplace_back(&optimizer, name);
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
  parts_->others.emplace_back([state = detail::SamplerState::of(sampler), prefetch,
                               key = label("loader", name)](Archive& archive) {
    const DataPosition position = serialize_position(
        archive, key, state->sampling, state->consumed(static_cast<std::int64_t>(prefetch)));
    archive.on_commit([state, position] { state->seek(position, /*is_restored=*/true); });
  });
  return *this;
}

Checkpoint& Checkpoint::add(std::int64_t& value, const std::string& name) {
  parts_->add_number(value, name);
  return *this;
}

Checkpoint& Checkpoint::add(double& value, const std::string& name) {
  parts_->add_number(value, name);
  return *this;
}

// As a tensor, since the header holds only UTF-8.
Checkpoint& Checkpoint::add(std::string& value, const std::string& name) {
  parts_->others.emplace_back([&value, key = "value/" + name](Archive& archive) {
    const auto bytes = serialize_bytes(archive, key, {value.begin(), value.end()});
    archive.on_commit([&value, bytes] { value.assign(bytes.begin(), bytes.end()); });
  });
  return *this;
}

Checkpoint& Checkpoint::add(Generator& value, const std::string& name) {
  parts_->others.emplace_back([&value, key = "value/" + name](Archive& archive) {
    archive.on_commit([&value, stored = Generator::from_state(serialize_bytes(
                                   archive, key, value.state()))] { value = stored; });
  });
  return *this;
}

Checkpoint& Checkpoint::add(at::Tensor& value, const std::string& name) {
  parts_->others.emplace_back([&value, key = "value/" + name](Archive& archive) {
    archive.on_commit([&value, stored = archive.serialize(key, value)] {
      if (value.defined() && stored.defined() && value.dtype() == stored.dtype() &&
          !stored.is_sparse() && value.sizes() == stored.sizes() && !value.is_sparse() &&
          at::has_internal_overlap(value) != at::MemOverlap::Yes) {
        value.detach().copy_(stored);
      } else {
        value = value.defined() && stored.defined() ? stored.to(value.device()) : stored;
      }
    });
  });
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

void Checkpoint::save(const std::filesystem::path& file) const {
  Runtime& job = *parts_->job;
  job.check_caller("Checkpoint::save");
  job.process_group().agree(job.fingerprint("Checkpoint::save"));
  detail::together(job.process_group(), "Checkpoint::save", [&] {
    if (job.process_group().process() == 0) {
      parts_->report_missing();
      Archive archive;
      parts_->visit(archive);
      detail::write_snapshot(detail::place_to_save(file), archive.snapshot());
    }
  });
}

void Checkpoint::load(const std::filesystem::path& file) {
  parts_->load(file, /*may_be_absent=*/false);
}
bool Checkpoint::resume(const std::filesystem::path& file) {
  return parts_->load(file, /*may_be_absent=*/true);
}

}  // namespace detddp
