#include <detddp/sampler.h>
#include <torch/serialize/archive.h>

#include "data/sampler_state.h"
#include "support/error.h"

namespace detddp {
namespace {

using detail::fail;

constexpr std::int64_t kArchiveFormat = 1;

std::string settings_of(const detail::Sampling& sampling) {
  std::string text = detail::concat("seed ", sampling.seed);
  for (const detail::Field& field : sampling.fields()) {
    text += ", " + field.name + " " + field.value;
  }
  return text;
}

// An archive may have its numbers in the saving program's locale, as in "seed 1,234". Words keep
// them apart.
std::string letters_and_digits(std::string settings) {
  std::erase_if(settings, [](char c) { return !std::isalnum(c, std::locale::classic()); });
  return settings;
}

c10::IValue read(torch::serialize::InputArchive& archive, const char* key, c10::TypeKind kind) {
  c10::IValue value;
  if (!archive.try_read(key, value) || value.type()->kind() != kind) {
    fail("DetSampler::load: the archive has no \"", key, "\"; load one that a DetSampler saved");
  }
  return value;
}

// Paired batches, as of labelled and unlabelled data, would be correlated.
void report_same_order(detail::Runtime& job, const detail::Sampling& sampling) {
  const auto has_default_order = [](const detail::Sampling& each) {
    return each.shuffle && !each.name;
  };
  for (const auto& entry : job.rng().living("sampler")) {
    const auto other = std::static_pointer_cast<detail::SamplerState>(entry->owner.lock());
    if (other && has_default_order(sampling) && has_default_order(other->sampling) &&
        other->sampling.population->size() == sampling.population->size()) {
      job.diagnostics().notify(
          "same order",
          detail::concat("DetSampler: two samplers of ", sampling.population->size(),
                         " samples have no name, so they shuffle alike; give each its own "
                         "SamplerOptions::name, or both one name if you mean that"));
    }
  }
}

std::size_t known_size(std::optional<std::size_t> size) {
  if (!size) {
    fail("DetSampler: the data set's size is unknown; make its size() return one");
  }
  return *size;
}

}  // namespace

DetSampler::DetSampler(const Job& job, std::optional<std::size_t> size, std::int64_t global_batch,
                       const SamplerOptions& options)
    : DetSampler(job, known_size(size), global_batch, options) {}

DetSampler::DetSampler(const Job& job, std::size_t size, std::int64_t global_batch,
                       const SamplerOptions& options) {
  const auto& state = detail::Runtime::of(job);
  state->check_caller("DetSampler");
  // A refusal comes after the comparison, so that no process waits for one that has thrown.
  std::optional<detail::Sampling> made;
  detail::Fields fields;
  std::exception_ptr refusal;
  try {
    fields = made.emplace(job, static_cast<std::int64_t>(size), global_batch, options).fields();
  } catch (const Error& error) {
    refusal = std::current_exception();
    fields = {{"data set size", detail::concat(size)}, {"refusal", error.what()}};
  }
  state->process_group().compare({"DetSampler"}, fields,
                                 "give every process the same data set and options");
  if (!made) {
    std::rethrow_exception(refusal);
  }
  const detail::Sampling& sampling = *made;
  report_same_order(*state, sampling);
  state_ = std::make_shared<detail::SamplerState>(state, sampling, options.global_view(),
                                                  state->rng().add("sampler", std::nullopt));
  state_->entry->owner = state_;
}

std::int64_t DetSampler::size() const { return state_->sampling.size; }
std::int64_t DetSampler::samples() const { return state_->sampling.length; }
std::int64_t DetSampler::global_batch() const { return state_->sampling.global_batch; }
std::int64_t DetSampler::batches() const { return state_->sampling.batches(); }
std::int64_t DetSampler::epoch() const { return state_->start.epoch; }
std::int64_t DetSampler::next_batch() const { return state_->next_batch(); }

std::vector<std::size_t> DetSampler::indices(std::int64_t epoch, std::int64_t batch) const {
  state_->sampling.check_position("DetSampler::indices", epoch, 0);
  detail::check_range("DetSampler::indices: the batch", batch, 0, batches() - 1);
  const auto order = state_->order_of(epoch);
  return order->indices(batch, {0, order->shape(batch).size});
}

void DetSampler::seek(std::int64_t epoch, std::int64_t batch) {
  state_->sampling.check_position("DetSampler::seek", epoch, batch);
  state_->seek({epoch, batch});
}

void DetSampler::set_epoch(std::int64_t epoch) {
  if (state_->restored && state_->requests == 0) {
    if (epoch == state_->start.epoch) {
      return;
    }
    state_->sampling.check_follows("DetSampler::set_epoch", state_->start, epoch,
                                   "sampler.epoch()");
  }
  seek(epoch, 0);
}

void DetSampler::reset(std::optional<std::size_t> new_size) {
  if (new_size && std::cmp_not_equal(*new_size, size())) {
    fail("DetSampler::reset: the size is fixed at ", size(), "; make a new sampler for ", *new_size,
         " samples");
  }
  state_->job->diagnostics().report_unused_slice();
  if (state_->requests > 0) {
    seek(epoch() + 1, 0);
  }
}

std::optional<std::vector<std::size_t>> DetSampler::next(std::size_t batch_size) {
  detail::SamplerState& state = *state_;
  if (std::cmp_not_equal(batch_size, global_batch())) {
    fail("DetSampler: the loader asks for batches of ", batch_size, ", but the global batch is ",
         global_batch(), "; give DataLoaderOptions the global batch");
  }
  const std::int64_t batch = next_batch();
  ++state.requests;
  // After a whole pass in a fixed order, as for validation, the next is the same.
  state.entry->has_advanced = state.sampling.shuffle || batch < batches();
  if (batch == batches()) {
    return std::nullopt;
  }
  const auto order = state.order_of(epoch());
  const BatchShape shape = order->shape(batch);
  if (state.global_view) {
    return order->indices(batch, {0, shape.size});
  }
  const detail::Topology& topology = state.job->dist().topology();
  const std::int64_t last_process = topology.size() - 1;
  if (const std::int64_t smallest =
          last_process > 0 && state.requests == 1 ? state.sampling.smallest_batch() : shape.size;
      smallest <= topology.ranks(last_process).begin) {
    fail("DetSampler: the ", state.sampling.has_token_budget() ? "smallest" : "last", " batch has ",
         smallest, " samples, which leaves process ", last_process,
         " none, and the stock loader cannot yield an empty batch; use ",
         state.sampling.has_token_budget() ? "global_view" : "Tail::Drop, Tail::Pad",
         " or detddp::make_data_loader");
  }
  state.job->diagnostics().set_slice_unused(last_process > 0 && state.requests == 1);
  state.job->diagnostics().exchange_draws_seen(state.job->rng().main().draws());
  return order->indices(batch,
                        {shape.rows(shape.ranks.begin).begin, shape.rows(shape.ranks.end - 1).end});
}

void DetSampler::save(torch::serialize::OutputArchive& archive) const {
  archive.write("format", c10::IValue(kArchiveFormat));
  archive.write("settings", c10::IValue(settings_of(state_->sampling)));
  archive.write("epoch", c10::IValue(epoch()));
  archive.write("next_batch", c10::IValue(next_batch()));
}

void DetSampler::load(torch::serialize::InputArchive& archive) {
  const auto integer = [&](const char* key) {
    return read(archive, key, c10::TypeKind::IntType).toInt();
  };
  if (integer("format") > kArchiveFormat) {
    fail("DetSampler::load: the archive has format ", integer("format"),
         ", and this detddp reads up to ", kArchiveFormat, "; use a newer detddp");
  }
  const std::string saved = read(archive, "settings", c10::TypeKind::StringType).toStringRef();
  if (letters_and_digits(saved) != letters_and_digits(settings_of(state_->sampling))) {
    fail("DetSampler::load: the archive is of a sampler with ", saved, ", but this one has ",
         settings_of(state_->sampling), "; make it with the saved settings");
  }
  seek(integer("epoch"), integer("next_batch"));
}

}  // namespace detddp
