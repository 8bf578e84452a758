#include <detddp/checkpoint_folder.h>

#include <algorithm>
#include <cmath>
#include <ranges>

#include "checkpoint/file_layout.h"
#include "checkpoint/job_file.h"
#include "checkpoint/parts.h"
#include "checkpoint/safetensors_file.h"
#include "checkpoint/step_files.h"
#include "support/error.h"

namespace detddp {
namespace {

using detail::fail;
using StepFiles = std::map<std::int64_t, std::filesystem::path>;

// What `look` finds in process 0's folder, in every process.
std::string in_folder(detail::Runtime& job, const char* what, const std::filesystem::path& folder,
                      c10::function_ref<std::string(const StepFiles&)> look) {
  job.check_caller(what);
  detail::ProcessGroup& group = job.process_group();
  std::string found;
  detail::together(group, what, [&] {
    if (group.process() == 0) {
      found = look(detail::step_files(detail::place_to_save(folder)));
    }
  });
  return group.all_gather({what}, found).front();
}

std::optional<double> metric_of(const std::filesystem::path& path) {
  const detail::SafetensorsFile file(path);
  const auto found = file.metadata().find(detail::kMetricKey);
  return found != file.metadata().end() ? detail::from_text<double>(found->second) : std::nullopt;
}

struct Ranking {
  std::vector<std::int64_t> best_first;
  /// Any of them may have been the best.
  std::vector<std::int64_t> unreadable;
};

Ranking rank(const StepFiles& files, bool greater_is_better, detail::Diagnostics& diagnostics) {
  Ranking ranking;
  std::multimap<double, std::int64_t> by_metric;
  for (const auto& [step, path] : files) {
    try {
      if (const auto metric = metric_of(path); metric && !std::isnan(*metric)) {
        by_metric.emplace(greater_is_better ? -*metric : *metric, step);
      }
    } catch (const Error& error) {
      ranking.unreadable.push_back(step);
      diagnostics.notify(
          "unreadable " + path.string(),
          detail::concat("CheckpointFolder: one file is neither ranked nor deleted: ",
                         error.what()));
    }
  }
  std::ranges::copy(by_metric | std::views::values, std::back_inserter(ranking.best_first));
  return ranking;
}

void delete_old(StepFiles files, const CheckpointFolderOptions& options,
                detail::Diagnostics& diagnostics) {
  // What killed runs left of earlier steps.
  for (const auto& [step, path] :
       detail::step_files(files.begin()->second.parent_path(), ".partial")) {
    if (step < files.rbegin()->first) {
      std::filesystem::remove(path);
    }
  }
  const std::optional<std::int64_t> keep_last = options.keep_last();
  if (!keep_last) {
    return;
  }
  const Ranking ranking = rank(files, options.greater_is_better(), diagnostics);
  files.erase(std::prev(files.end(), std::min(*keep_last, std::ssize(files))), files.end());
  for (const std::int64_t step : ranking.best_first | std::views::take(options.keep_best())) {
    files.erase(step);
  }
  for (const std::int64_t step : ranking.unreadable) {
    files.erase(step);
  }
  for (const std::filesystem::path& path : files | std::views::values) {
    std::filesystem::remove(path);
  }
}

}  // namespace

CheckpointFolder::CheckpointFolder(Checkpoint& checkpoint, std::filesystem::path folder,
                                   const CheckpointFolderOptions& options)
    : checkpoint_(&checkpoint), folder_(std::move(folder)), options_(options) {
  if (folder_.empty()) {
    fail("CheckpointFolder: the path is empty; give a folder of this run's own");
  }
  detail::check_range("CheckpointFolder: keep_last", options.keep_last().value_or(1), 1, INT64_MAX);
  detail::check_range("CheckpointFolder: keep_best", options.keep_best(), 0, INT64_MAX);
  checkpoint.check_writable(folder_ / detail::step_file_name(0));
}

std::optional<std::filesystem::path> CheckpointFolder::latest() const {
  const std::string name = in_folder(
      *checkpoint_->parts_->job, "CheckpointFolder::latest", folder_, [](const StepFiles& files) {
        return files.empty() ? "" : detail::step_file_name(files.rbegin()->first);
      });
  return name.empty() ? std::nullopt : std::optional(folder_ / name);
}

std::optional<std::filesystem::path> CheckpointFolder::best() const {
  detail::Runtime& job = *checkpoint_->parts_->job;
  const std::string name =
      in_folder(job, "CheckpointFolder::best", folder_, [&](const StepFiles& files) {
        const auto steps = rank(files, options_.greater_is_better(), job.diagnostics()).best_first;
        return steps.empty() ? "" : detail::step_file_name(steps.front());
      });
  return name.empty() ? std::nullopt : std::optional(folder_ / name);
}

bool CheckpointFolder::resume() {
  const std::optional<std::filesystem::path> file = latest();
  if (!file) {
    return false;
  }
  try {
    checkpoint_->load(*file);
  } catch (const Error& error) {
    fail(error.what(), "; to go on from an earlier checkpoint, move this one out of the folder");
  }
  is_own_ = true;
  return true;
}

std::filesystem::path CheckpointFolder::save(std::int64_t step, std::optional<double> metric) {
  constexpr const char* kSave = "CheckpointFolder::save";
  detail::check_range("CheckpointFolder::save: the step", step, 0, INT64_MAX);
  const Checkpoint::Parts& parts = *checkpoint_->parts_;
  std::map<std::string, std::string> metadata;
  in_folder(*parts.job, kSave, folder_, [&](const StepFiles& files) {
    if (!files.empty() && !is_own_) {
      fail(folder_.string(),
           " holds checkpoints that this run did not resume from; call resume() "
           "before training, or give another folder");
    }
    if (!files.empty() && files.rbegin()->first > step) {
      fail(folder_.string(), " has step ", files.rbegin()->first,
           ", and a resume would take that and not step ", step,
           "; count steps over the whole run, or move the later files away");
    }
    if (const auto value = metric || !files.contains(step) ? metric : metric_of(files.at(step))) {
      metadata[detail::kMetricKey] = detail::to_text(*value);
    }
    return "";
  });
  std::filesystem::path file = folder_ / detail::step_file_name(step);
  parts.save(file, metadata);
  is_own_ = true;
  in_folder(*parts.job, kSave, folder_, [&](const StepFiles& files) {
    if (!files.empty()) {
      delete_old(files, options_, parts.job->diagnostics());
    }
    return "";
  });
  return file;
}

}  // namespace detddp
