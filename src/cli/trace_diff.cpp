#include "cli/trace_diff.h"

#include <algorithm>
#include <fstream>
#include <tuple>

#include "support/error.h"
#include "support/numbers.h"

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

std::optional<Divergence> compare_stage(const CallRecord& first, const CallRecord& second,
                                        const std::string& stage) {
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
  Divergence divergence{first, stage, {}};
  for (const auto& [name, pair] : values) {
    divergence.differences.push_back({name, pair});
  }
  if (divergence.is_by_rank()) {
    std::ranges::stable_sort(divergence.differences, {},
                             [](const Difference& d) { return d.name.size(); });
  }
  return divergence;
}

std::optional<Divergence> compare_calls(const CallRecord& first, const CallRecord& second) {
  if (identity(first) != identity(second)) {
    return Divergence{first, "call", {{"", {describe(first), describe(second)}}}};
  }
  for (const char* stage : kStages) {
    if (auto divergence = compare_stage(first, second, stage)) {
      return divergence;
    }
  }
  // Stages that a later release has added.
  for (const CallRecord* record : {&first, &second}) {
    for (const auto& stage : record->stages) {
      if (std::ranges::find(kStages, stage.first) == kStages.end()) {
        if (auto divergence = compare_stage(first, second, stage.first)) {
          return divergence;
        }
      }
    }
  }
  return std::nullopt;
}

using Pair = std::array<std::optional<CallRecord>, 2>;

std::string layout_fact(RunFacts facts, const char* name) { return facts.by_kind["layout"][name]; }

// A resumed run starts later than an unbroken one, and may evaluate first. So the comparison starts
// at its first call with gradients.
void skip_to_common_start(Pair& calls, const std::array<TraceReader*, 2>& readers,
                          TraceDiff& diff) {
  const std::optional<CallRecord>& first = calls[0];
  const std::optional<CallRecord>& second = calls[1];
  if (!first || !second) {
    fail(diff.names.at(first ? 1 : 0),
         " records no call of a model; trace a run that takes a step");
  }
  const auto resumed = [&](std::size_t side) {
    return !layout_fact(readers.at(side)->facts(), "checkpoint: loaded").empty();
  };
  if (identity(*first) == identity(*second) || (!resumed(0) && !resumed(1))) {
    return;
  }
  const std::size_t late = resumed(0) && (!resumed(1) || first->step > second->step) ? 0 : 1;
  const auto skip_until = [&](std::size_t side, const auto& wanted) -> CallRecord& {
    std::optional<CallRecord>& call = calls.at(side);
    while (call && !wanted(*call)) {
      call = readers.at(side)->next();
    }
    if (!call) {
      fail("the traces have no step in common, since ", diff.names.at(late),
           " resumed later; compare runs over the same steps");
    }
    return *call;
  };
  CallRecord& start =
      skip_until(late, [](const CallRecord& call) { return call.stages.contains("gradients"); });
  start.evaluations = skip_until(1 - late, [&](const CallRecord& call) {
                        return call.stages.contains("gradients") && call.model == start.model &&
                               call.step == start.step;
                      }).evaluations;
  diff.remarks.push_back(concat(diff.names.at(late), " starts at step ", start.step,
                                ", so earlier steps were not compared"));
}

struct TraceFile {
  explicit TraceFile(const fs::path& path) : stream(open(path)), reader(stream, path) {}

  static std::ifstream open(const fs::path& path) {
    std::ifstream file(path, std::ios::binary);
    if (!file) {
      fail("cannot open ", path.string(), "; check the path and its permissions");
    }
    return file;
  }

  std::ifstream stream;
  TraceReader reader;
};

std::vector<fs::path> newest_run(const fs::path& path, std::vector<std::string>& remarks) {
  if (!fs::is_directory(path)) {
    return {path};
  }
  std::vector<fs::path> files = detail::traces_in(path);
  if (files.empty()) {
    fail(path.string(), " holds no trace; give a folder that DETDDP_TRACE or --trace named");
  }
  const auto jobs =
      detail::from_text<std::int64_t>(layout_fact(TraceFile(files.back()).reader.facts(), "job"));
  const std::int64_t older = std::ssize(files) - std::max<std::int64_t>(jobs.value_or(1), 1);
  if (older > 0) {
    remarks.push_back(concat(path.string(), " holds ", older,
                             " more of earlier runs; name a file to compare it"));
    files.erase(files.begin(), files.begin() + older);
  }
  return files;
}

}  // namespace

bool Divergence::is_by_rank() const {
  return stage == "input" || stage == "draws" || stage == "output" || stage == "loss";
}

std::string Divergence::operators_place() const {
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

  const std::optional<CallRecord>& of_first = calls[0];
  const std::optional<CallRecord>& of_second = calls[1];
  for (; of_first && of_second; calls = {first.next(), second.next()}) {
    const CallRecord& a = *of_first;
    const CallRecord& b = *of_second;
    // A shorter run's last weights are those that the longer one starts this call with.
    if ((a.call == "end") != (b.call == "end") && diff.same_calls > 0) {
      if (a.model == b.model && a.step == b.step) {
        diff.divergence = compare_stage(a, b, "weights");
      }
      calls.at(a.call == "end" ? 0 : 1).reset();
      break;
    }
    diff.divergence = compare_calls(a, b);
    if (diff.divergence) {
      break;
    }
    ++diff.same_calls;
    diff.saw_gradients |= a.stages.contains("gradients");
  }

  for (std::size_t side = 0; side < 2; ++side) {
    diff.facts.at(side) = readers.at(side)->facts();
    if (readers.at(side)->was_cut_off()) {
      diff.remarks.push_back(diff.names.at(side) + " is cut off in its last line");
    }
    if (const auto& call = calls.at(side); call && !diff.divergence) {
      diff.lengths_differ = true;
      diff.remarks.push_back(
          concat(diff.names.at(side), " goes on from step ", call->step, ", where the other ends"));
    }
  }
  return diff;
}

TraceDiff diff_traces(const fs::path& first, const fs::path& second) {
  std::vector<std::string> remarks;
  const std::vector<fs::path> a = newest_run(first, remarks);
  const std::vector<fs::path> b = newest_run(second, remarks);
  if (a.size() != b.size()) {
    remarks.push_back(concat("one run made ", a.size(), " jobs and the other ", b.size()));
  }
  TraceDiff diff;
  for (std::size_t job = 0; job < std::min(a.size(), b.size()) && !diff.divergence; ++job) {
    TraceFile first_file(a[job]);
    TraceFile second_file(b[job]);
    const TraceDiff earlier =
        std::exchange(diff, diff_traces(first_file.reader, second_file.reader));
    diff.same_calls += earlier.same_calls;
    diff.saw_gradients |= earlier.saw_gradients;
    std::ranges::copy(diff.remarks, std::back_inserter(remarks));
  }
  diff.remarks = std::move(remarks);
  return diff;
}

}  // namespace detddp::cli
