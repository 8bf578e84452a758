#include <fmt/format.h>

#include <algorithm>
#include <deque>
#include <fstream>
#include <iostream>

#include "cli/commands.h"
#include "cli/launcher.h"
#include "cli/operator_diff.h"
#include "cli/scratch_folder.h"
#include "cli/trace_diff.h"
#include "support/numbers.h"

namespace detddp::cli {
namespace {

namespace fs = std::filesystem;
using detail::fail;

struct Layout {
  std::int64_t processes;
  std::int64_t threads;
  std::int64_t workers;
  std::int64_t bucket_kb;
};

constexpr Layout kBaseline{1, 1, 0, 4096};

std::string last_lines(const fs::path& log) {
  constexpr std::size_t kLines = 15;
  std::deque<std::string> lines;
  std::ifstream file(log);
  for (std::string line; std::getline(file, line);) {
    lines.push_back("\n  " + line);
    if (lines.size() > kLines) {
      lines.pop_front();
    }
  }
  std::string text = lines.empty() ? "" : "; its output ended with:";
  for (const std::string& line : lines) {
    text += line;
  }
  return text;
}

class Runner {
 public:
  explicit Runner(std::vector<std::string> arguments) : arguments_(std::move(arguments)) {}

  // Returns the folder of the run's traces: one for each Job that the program made.
  fs::path run(const Layout& layout, std::optional<std::int64_t> steps,
               const std::string& operators = "") {
    fs::path folder = scratch_.path() / std::to_string(runs_++);
    fs::create_directory(folder);
    const Command command{arguments_,
                          layout.processes,
                          {{"DETDDP_TRACE", folder},
                           {"DETDDP_CHECKPOINT_FOLDER", folder / "checkpoints"},
                           {"DETDDP_TRACE_OPERATORS", operators},
                           {"DETDDP_STOP_AFTER", steps ? std::to_string(*steps) : ""},
                           {"DETDDP_THREADS", std::to_string(layout.threads)},
                           {"DETDDP_WORKERS", std::to_string(layout.workers)},
                           {"DETDDP_BUCKET_KB", std::to_string(layout.bucket_kb)},
                           {"OMP_NUM_THREADS", std::to_string(layout.threads)}},
                          folder / "output"};
    try {
      run_job(command);
    } catch (const Error& error) {
      // A program that catches everything may take the stop for an error.
      if (!fs::exists(folder / detail::kStoppedFile)) {
        fail("the program failed with ", layout.processes, " processes and ", layout.threads,
             " threads: ", error.what(), last_lines(folder / "output"));
      }
    }
    if (detail::traces_in(folder).empty()) {
      fail(arguments_.front(),
           " left no trace, so it made no detddp::Job; give a program that trains with detddp");
    }
    return folder;
  }

 private:
  std::vector<std::string> arguments_;
  ScratchFolder scratch_;
  int runs_ = 0;
};

std::vector<Layout> layouts_for(RunFacts facts) {
  auto& recipe = facts.by_kind["recipe"];
  const std::int64_t replicas = detail::from_text<std::int64_t>(recipe["replicas"]).value_or(1);
  std::vector<Layout> layouts = {kBaseline,
                                 {1, std::min<std::int64_t>(replicas, 3), 4, 64},
                                 {1, std::min<std::int64_t>(replicas, 8), 1, 1024}};
  if (replicas > 1 && !recipe.contains("DetDDP::forward: processes")) {
    layouts.push_back({2, std::min<std::int64_t>(replicas / 2, 2), 2, 256});
  }
  return layouts;
}

void print_row(const Layout& layout, const std::string& result) {
  std::cout << fmt::format("{:>9}{:>9}{:>9}{:>12}  {}\n", layout.processes, layout.threads,
                           layout.workers, layout.bucket_kb, result)
            << std::flush;
}

void name_operator(Runner& runner, const Layout& layout, const Divergence& divergence,
                   std::int64_t steps) {
  const std::string place = divergence.operators_place();
  const fs::path first = runner.run(kBaseline, steps, place);
  const fs::path second = runner.run(layout, steps, place);
  const std::optional<Divergence> again = diff_traces(first, second).divergence;
  if (!again || again->operators_place() != place) {
    std::cout << "On a rerun they " << (again ? "diverged at " + again->where() : "agreed that far")
              << ", so the fault depends on timing or on memory that was never written.\n";
  } else if (const std::string found = first_differing_operator(first, second); !found.empty()) {
    std::cout << "The first operator whose output differs: " << found << '\n';
  } else {
    std::cout
        << "No operator's output differs in that stage, so the difference comes from other code.\n";
  }
}

}  // namespace

bool verify(const std::vector<std::string>& arguments, std::optional<std::int64_t> steps) {
  Runner runner(arguments);
  const fs::path baseline = runner.run(kBaseline, steps);
  const TraceDiff itself = diff_traces(baseline, baseline);
  if (!itself.saw_gradients) {
    fail(arguments.front(),
         " took no training step, so there is nothing to verify; let it take some");
  }
  std::cout << "processes  threads  workers  bucket KiB  result\n";
  print_row(kBaseline, fmt::format("the baseline, of {} calls", itself.same_calls));

  std::optional<std::pair<Layout, TraceDiff>> culprit;
  for (const Layout& layout : layouts_for(itself.facts[0])) {
    TraceDiff diff;
    try {
      diff = diff_traces(baseline, runner.run(layout, steps));
    } catch (const Error&) {
      if (!culprit) {
        throw;
      }
      print_row(layout, "failed");
      continue;
    }
    const bool same = !diff.divergence && diff.remarks.empty();
    print_row(layout, same              ? "same"
                      : diff.divergence ? "differs at " + diff.divergence->where()
                                        : "differs in length");
    if (!same && !culprit) {
      culprit.emplace(layout, std::move(diff));
    }
  }
  if (!culprit) {
    std::cout << "same: every layout gave the baseline's bits"
              << (steps ? fmt::format(", as far as step {}\n", *steps) : "\n");
    return true;
  }
  auto& [layout, diff] = *culprit;
  diff.names = {"the baseline", "the first run that differs"};
  std::cout << '\n' << diff.text() << std::flush;
  if (const std::optional<Divergence>& divergence = diff.divergence) {
    // Not every call is a step, so this many reach the divergence.
    name_operator(runner, layout, *divergence,
                  std::min(diff.same_calls + 1, steps.value_or(INT64_MAX)));
  }
  return false;
}

}  // namespace detddp::cli
