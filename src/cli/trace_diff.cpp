#include "cli/trace_diff.h"

#include <algorithm>
#include <fstream>
#include <tuple>

#include "support/error.h"

namespace detddp::cli {
namespace {

namespace fs = std::filesystem;
using detail::CallRecord;
using detail::concat;
using detail::fail;

// In the order in which one leads to the next.
constexpr std::array kStages = {"weights", "main stream", "input",     "draws",  "output",
                                "loss",    "metrics",     "gradients", "buffers"};

auto identity(const CallRecord& record) {
  return std::tie(record.step, record.evaluations, record.model, record.call);
}

std::string describe(const CallRecord& record) {
  return concat(record.call, " of model \"", record.model, "\" at step ", record.step, " after ",
                record.evaluations, " evaluations");
}

std::optional<Parting> compare_stage(const CallRecord& first, const CallRecord& second,
                                     const char* stage) {
  std::map<std::string, std::array<std::string, 2>> values;
  for (std::size_t side = 0; const CallRecord* record : {&first, &second}) {
    if (const auto found = record->stages.find(stage); found != record->stages.end()) {
      for (const auto& [name, value] : found->second) {
        values.try_emplace(name, std::array<std::string, 2>{"missing", "missing"})
            .first->second.at(side) = value;
      }
    }
    ++side;
  }
  std::erase_if(values, [](const auto& entry) { return entry.second[0] == entry.second[1]; });
  if (values.empty()) {
    return std::nullopt;
  }
  Parting parting{first, stage, {}};
  for (const auto& [name, pair] : values) {
    parting.differences.push_back({name, pair});
  }
  if (parting.is_by_rank()) {
    std::ranges::stable_sort(parting.differences, {},
                             [](const Difference& d) { return d.name.size(); });
  }
  return parting;
}

std::optional<Parting> compare_calls(const CallRecord& first, const CallRecord& second) {
  if (identity(first) != identity(second)) {
    return Parting{first, "call", {{"", {describe(first), describe(second)}}}};
  }
  for (const char* stage : kStages) {
    if (auto parting = compare_stage(first, second, stage)) {
      return parting;
    }
  }
  return std::nullopt;
}

using Pair = std::array<std::optional<CallRecord>, 2>;

// A resumed run starts later than an unbroken one.
void skip_to_common_start(Pair& calls, const std::array<TraceReader*, 2>& readers,
                          TraceDiff& diff) {
  if (!calls[0] || !calls[1]) {
    fail(diff.names.at(calls[0] ? 1 : 0),
         " records no call of a model; trace a run that takes a step");
  }
  if (calls[0]->step == calls[1]->step) {
    return;
  }
  const std::size_t early = calls[0]->step < calls[1]->step ? 0 : 1;
  const CallRecord start = calls.at(1 - early).value_or(CallRecord());
  std::optional<CallRecord>& call = calls.at(early);
  while (call && identity(*call) != identity(start)) {
    call = readers.at(early)->next();
  }
  if (!call) {
    fail("the traces have no call in common: ", diff.names.at(1 - early), " starts with ",
         describe(start), "; compare runs over the same steps");
  }
  diff.remarks.push_back(concat(diff.names.at(1 - early), " starts at step ", start.step,
                                ", so earlier steps were not compared"));
}

std::ifstream open_trace(fs::path& path) {
  if (fs::is_directory(path)) {
    const std::vector<fs::path> traces = detail::traces_in(path);
    if (traces.empty()) {
      fail(path.string(), " holds no trace; give a folder that DETDDP_TRACE or --trace named");
    }
    path = traces.back();
  }
  std::ifstream file(path, std::ios::binary);
  if (!file) {
    fail("cannot open ", path.string(), "; check the path and its permissions");
  }
  return file;
}

}  // namespace

bool Parting::is_by_rank() const {
  return stage == "input" || stage == "draws" || stage == "output" || stage == "loss";
}

std::string Parting::operators_place() const {
  if (stage == "weights") {
    return record.place_of_weights();
  }
  return stage == "input" ? record.place_of_input() : record.place_of_replicas();
}

TraceDiff diff_traces(TraceReader& first, TraceReader& second) {
  TraceDiff diff{.names = {first.name(), second.name()}};
  const std::array readers{&first, &second};
  Pair calls{first.next(), second.next()};
  skip_to_common_start(calls, readers, diff);

  for (; calls[0] && calls[1]; calls = {first.next(), second.next()}) {
    const CallRecord& a = *calls[0];
    const CallRecord& b = *calls[1];
    // A shorter run's last weights are those that the longer one starts this call with.
    if ((a.call == "end") != (b.call == "end") && diff.same_calls > 0) {
      if (a.model == b.model && a.step == b.step) {
        diff.parting = compare_stage(a, b, "weights");
      }
      calls.at(a.call == "end" ? 0 : 1).reset();
      break;
    }
    diff.parting = compare_calls(a, b);
    if (diff.parting) {
      break;
    }
    ++diff.same_calls;
  }

  for (std::size_t side = 0; side < 2; ++side) {
    diff.facts.at(side) = readers.at(side)->facts();
    if (readers.at(side)->was_cut_off()) {
      diff.remarks.push_back(diff.names.at(side) + " is cut off in its last line");
    }
    if (const auto& call = calls.at(side); call && !diff.parting) {
      diff.remarks.push_back(
          concat(diff.names.at(side), " goes on from step ", call->step, ", where the other ends"));
    }
  }
  return diff;
}

TraceDiff diff_traces(const fs::path& first, const fs::path& second) {
  std::array paths{first, second};
  std::array files{open_trace(paths[0]), open_trace(paths[1])};
  TraceReader first_reader(files[0], paths[0]);
  TraceReader second_reader(files[1], paths[1]);
  return diff_traces(first_reader, second_reader);
}

}  // namespace detddp::cli
