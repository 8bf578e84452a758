#include <algorithm>
#include <deque>
#include <format>
#include <fstream>
#include <iostream>

#include "cli/commands.h"
#include "cli/operator_diff.h"
#include "cli/process_group.h"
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
      fail("the program failed with ", layout.processes, " processes and ", layout.threads,
           " threads: ", error.what(), last_lines(folder / "output"));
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

// The first job's comparison that finds a difference, or else the last.
TraceDiff compare_runs(const fs::path& first, const fs::path& second) {
  const std::vector<fs::path> a = detail::traces_in(first);
  const std::vector<fs::path> b = detail::traces_in(second);
  if (a.size() != b.size()) {
    fail("one run made ", a.size(), " jobs and another ", b.size(),
         "; verify a program that does the same each time");
  }
  TraceDiff diff;
  for (std::size_t job = 0; job < a.size() && !diff.parting && diff.remarks.empty(); ++job) {
    try {
      diff = diff_traces(a[job], b[job]);
    } catch (const Error& error) {
      fail(error.what(),
           " (if the program resumes from a checkpoint that it wrote, turn that off)");
    }
  }
  return diff;
}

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
  std::cout << std::format("{:>9}{:>9}{:>9}{:>12}  {}\n", layout.processes, layout.threads,
                           layout.workers, layout.bucket_kb, result)
            << std::flush;
}

void name_operator(Runner& runner, const Layout& layout, const Parting& parting) {
  const std::string place = parting.operators_place();
  const fs::path first = runner.run(kBaseline, parting.record.step + 1, place);
  const fs::path second = runner.run(layout, parting.record.step + 1, place);
  const std::optional<Parting> again = compare_runs(first, second).parting;
  if (!again || again->operators_place() != place) {
    std::cout << "On a rerun they " << (again ? "parted at " + again->where() : "agreed that far")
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
  const TraceDiff itself = compare_runs(baseline, baseline);
  std::cout << "processes  threads  workers  bucket KiB  result\n";
  print_row(kBaseline, std::format("the baseline, of {} calls", itself.same_calls));

  std::optional<std::pair<Layout, TraceDiff>> culprit;
  for (const Layout& layout : layouts_for(itself.facts[0])) {
    TraceDiff diff = compare_runs(baseline, runner.run(layout, steps));
    const bool same = !diff.parting && diff.remarks.empty();
    print_row(layout, same           ? "same"
                      : diff.parting ? "differs at " + diff.parting->where()
                                     : "differs in length");
    if (!same && !culprit) {
      culprit.emplace(layout, std::move(diff));
    }
  }
  if (!culprit) {
    std::cout << "same: every layout gave the baseline's bits\n";
    return true;
  }
  auto& [layout, diff] = *culprit;
  diff.names = {"the baseline", "the first run that differs"};
  std::cout << '\n' << diff.text() << std::flush;
  if (const std::optional<Parting>& parting = diff.parting) {
    name_operator(runner, layout, *parting);
  }
  return false;
}

}  // namespace detddp::cli
