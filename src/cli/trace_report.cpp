// A comparison of two traces, in words and in JSON.

#include <algorithm>
#include <sstream>

#include "cli/trace_diff.h"
#include "support/error.h"
#include "support/numbers.h"

namespace detddp::cli {
namespace {

using detail::concat;
using detail::Json;

constexpr std::size_t kMostShown = 5;

struct Cause {
  std::string kind;
  Difference difference;
};

// The recipe decides the bits, the environment may, and the layout does only through a fault.
std::vector<Cause> likeliest_causes(const std::array<RunFacts, 2>& facts) {
  std::vector<Cause> causes;
  const auto add_kind = [&](const std::string& kind) {
    std::map<std::string, std::array<std::string, 2>> values;
    for (std::size_t side = 0; side < 2; ++side) {
      if (const auto found = facts.at(side).by_kind.find(kind);
          found != facts.at(side).by_kind.end()) {
        for (const auto& [name, value] : found->second) {
          values.try_emplace(name, std::array<std::string, 2>{"absent", "absent"})
              .first->second.at(side) = value;
        }
      }
    }
    for (const auto& [name, pair] : values) {
      if (pair[0] != pair[1]) {
        causes.push_back({kind, {name, pair}});
      }
    }
  };
  add_kind("recipe");
  add_kind("environment");
  for (const RunFacts& run : facts) {
    for (const std::string& notice : run.notices) {
      if (std::ranges::none_of(
              causes, [&](const Cause& cause) { return cause.difference.name == notice; })) {
        causes.push_back({"notice", {notice, {}}});
      }
    }
  }
  add_kind("layout");
  return causes;
}

const char* hint_for(const Divergence& divergence) {
  const std::string& stage = divergence.stage;
  if (stage == "weights") {
    return divergence.record.step == 0
               ? "The initial weights differ. Was the model built before the Job?"
               : "The gradients before agreed, so look at the optimizer, and at code that edits "
                 "weights or gradients.";
  }
  if (stage == "input") {
    return "Look at the data set and its transforms: changed files, std::rand, the clock, or state "
           "shared by workers.";
  }
  if (stage == "main stream" || stage == "call") {
    return "The programs took different paths between calls.";
  }
  if (stage == "gradients") {
    return "The losses agreed, so look at hooks and custom backward functions.";
  }
  return "Weights and inputs agreed, so look in the model and callback for state that is not a "
         "buffer, or randomness from outside the streams.";
}

}  // namespace

std::string Divergence::where() const {
  const std::string& name = differences.front().name;
  return concat("step ", record.step, record.model == "0" ? "" : " of model " + record.model, ", ",
                stage,
                is_by_rank()   ? ", rank " + name
                : name.empty() ? ""
                               : ", " + name);
}

Json TraceDiff::json() const {
  Json report = {{"kind", "traces"},         {"files", names},     {"same", !divergence},
                 {"same_calls", same_calls}, {"remarks", remarks}, {"first_difference", nullptr},
                 {"causes", Json::array()}};
  if (divergence) {
    const Difference& first = divergence->differences.front();
    const auto rank =
        divergence->is_by_rank() ? detail::from_text<std::int64_t>(first.name) : std::nullopt;
    const bool by_tensor = !divergence->is_by_rank() && divergence->stage != "call" &&
                           divergence->stage != "main stream";
    report["first_difference"] = {{"step", divergence->record.step},
                                  {"model", divergence->record.model},
                                  {"call", divergence->record.call},
                                  {"stage", divergence->stage},
                                  {"rank", rank ? Json(*rank) : Json()},
                                  {"tensor", by_tensor ? Json(first.name) : Json()},
                                  {"values", first.values},
                                  {"others", divergence->differences.size() - 1}};
  }
  for (const auto& [kind, difference] : likeliest_causes(facts)) {
    report["causes"].push_back({{"kind", kind},
                                {"name", difference.name},
                                {"values", kind == "notice" ? Json() : Json(difference.values)}});
  }
  return report;
}

std::string TraceDiff::text() const {
  std::ostringstream out;
  out << "A: " << names[0] << "\nB: " << names[1] << '\n';
  if (!divergence) {
    out << "same: all " << same_calls << " calls that both made agree\n";
  } else {
    out << "differ: first at " << divergence->where() << " (" << divergence->record.call
        << " of model \"" << divergence->record.model << "\")\n";
    for (const auto& [name, values] :
         std::span(divergence->differences)
             .first(std::min(kMostShown, divergence->differences.size()))) {
      out << "  " << (divergence->is_by_rank() ? "rank " : "") << name << (name.empty() ? "" : ": ")
          << values[0] << " in A, " << values[1] << " in B\n";
    }
    if (divergence->differences.size() > kMostShown) {
      out << "  and " << divergence->differences.size() - kMostShown << " more\n";
    }
  }
  for (const std::string& remark : remarks) {
    out << "note: " << remark << '\n';
  }
  const std::vector<Cause> causes = likeliest_causes(facts);
  if (!causes.empty()) {
    out << (divergence ? "Possible causes, likeliest first:\n" : "They agree in spite of:\n");
  }
  for (const auto& [kind, difference] : causes) {
    out << "  " << kind << ": " << difference.name
        << (kind == "notice"
                ? ""
                : concat(" is ", difference.values[0], " in A, ", difference.values[1], " in B"))
        << '\n';
  }
  if (divergence && (causes.empty() || causes.front().kind == "layout")) {
    out << hint_for(*divergence) << '\n';
  }
  return out.str();
}

}  // namespace detddp::cli
