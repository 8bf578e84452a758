#include "trace/trace.h"

#include <fcntl.h>

#include <algorithm>
#include <iomanip>

#include "support/error.h"
#include "support/json.h"
#include "support/numbers.h"
#include "support/variables.h"

namespace detddp::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kNameStart = "trace-";

// 0 if the file is not a trace.
std::int64_t number_of(const fs::path& file) {
  const std::string stem = file.stem();
  if (file.extension() != ".jsonl" || !stem.starts_with(kNameStart)) {
    return 0;
  }
  return from_text<std::int32_t>(stem.substr(kNameStart.size())).value_or(0);
}

Json object_of(const Fields& fields, const std::string& prefix = "") {
  Json object = Json::object();
  for (const Field& field : fields) {
    object[prefix + field.name] = field.value;
  }
  return object;
}

}  // namespace

std::vector<fs::path> traces_in(const fs::path& folder) {
  std::vector<fs::path> files;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    if (number_of(entry.path()) > 0) {
      files.push_back(entry.path());
    }
  }
  std::ranges::sort(files, {}, number_of);
  return files;
}

Trace::Trace(const fs::path& folder, bool writes, const Fields& recipe, const Fields& environment,
             const Fields& layout)
    : folder_(folder),
      job_(std::ranges::find(layout, "job", &Field::name)->value),
      operators_place_(variable("DETDDP_TRACE_OPERATORS")) {
  if (operators_place_) {
    observer_.emplace();
  }
  if (!writes) {
    return;
  }
  if (std::error_code error; !fs::create_directories(folder, error) && error) {
    fail("Job: cannot make the trace's folder \"", folder.string(), "\": ", error.message(),
         "; choose another");
  }
  const std::vector<fs::path> earlier = traces_in(folder);
  const std::int64_t number = earlier.empty() ? 1 : number_of(earlier.back()) + 1;
  file_.emplace(folder / concat(kNameStart, std::setfill('0'), std::setw(4), number, ".jsonl"),
                O_WRONLY | O_CREAT | O_EXCL);
  write(to_line({{"detddp_trace", kTraceFormat},
                 {"recipe", object_of(recipe)},
                 {"environment", object_of(environment)},
                 {"layout", object_of(layout)}}));
}

// Unbuffered, so that a crash loses at most the line being written.
void Trace::write(const std::string& line) {
  const std::scoped_lock lock(mutex_);
  if (file_) {
    file_->write(std::as_bytes(std::span(line)));
  }
}

void Trace::add_facts(const char* kind, const std::string& owner, const Fields& fields) {
  write(to_line({{kind, object_of(fields, owner + ": ")}}));
}

void Trace::add_notice(const std::string& text) { write(to_line({{"notice", text}})); }

void Trace::add_call(const CallRecord& record) {
  write(to_line({{"call", record.call},
                 {"model", record.model},
                 {"step", record.step},
                 {"evaluations", record.evaluations},
                 {"epoch", record.epoch},
                 {"batch", record.batch},
                 {"stages", record.stages}}));
}

void Trace::mark_stopped() const {
  if (writes()) {
    const File mark(folder_ / kStoppedFile, O_WRONLY | O_CREAT);
  }
}

void Trace::mark_saved(std::int64_t calls) const {
  if (writes()) {
    const std::string line = concat(calls, "\n");
    File(folder_ / kSavesFile, O_WRONLY | O_CREAT | O_APPEND).write(std::as_bytes(std::span(line)));
  }
}

std::optional<fs::path> Trace::operator_file(const std::string& place,
                                             const std::string& who) const {
  if (place != operators_place_) {
    return std::nullopt;
  }
  std::string name = job_ == "1" ? who : who + " in job " + job_;
  std::ranges::replace(name, '/', ' ');
  return folder_ / "operators" / name;
}

}  // namespace detddp::detail
