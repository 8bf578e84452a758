#include "checkpoint/job_file.h"

#include <ATen/ops/empty.h>

#include "support/dense.h"
#include "support/error.h"
#include "support/variables.h"
#include "support/wire.h"

namespace detddp::detail {
namespace {

constexpr const char* kLoad = "Checkpoint::load";

// A trial run starts afresh, but may have renamed the link to a file that it saved.
bool was_saved(const std::filesystem::path& file) {
  const auto folder = variable("DETDDP_CHECKPOINT_FOLDER");
  std::error_code no_link;
  return std::filesystem::exists(place_to_save(file)) ||
         (folder && std::filesystem::read_symlink(file, no_link).native().starts_with(*folder));
}

std::string outline_of(const Snapshot& snapshot) {
  WireWriter writer;
  writer.integer(std::ssize(snapshot.values));
  for (const auto& [key, value] : snapshot.values) {
    writer.text(key).text(value);
  }
  for (const auto& [key, tensor] : snapshot.tensors) {
    writer.text(key).form(tensor);
  }
  return writer.bytes();
}

Snapshot from_outline(std::string_view outline) {
  Snapshot snapshot;
  WireReader reader(outline);
  for (std::int64_t values = reader.integer(); values > 0; --values) {
    const std::string_view key = reader.text();
    snapshot.values.emplace(key, reader.text());
  }
  while (!reader.done()) {
    const std::string_view key = reader.text();
    snapshot.tensors.emplace(key, reader.form());
  }
  return snapshot;
}

}  // namespace

std::filesystem::path place_to_save(const std::filesystem::path& file) {
  const auto folder = variable("DETDDP_CHECKPOINT_FOLDER");
  return folder ? std::filesystem::path(*folder) /
                      std::filesystem::absolute(file).lexically_normal().relative_path()
                : file;
}

std::filesystem::path place_to_read(const std::filesystem::path& file) {
  const std::filesystem::path saved = place_to_save(file);
  return std::filesystem::is_regular_file(saved) ? saved : file;
}

void link_in_overlay(const std::filesystem::path& file) {
  // The mark exists in the overlay alone, so a program that has left it replaces nothing.
  const auto mark = variable("DETDDP_OVERLAY_MARK");
  if (std::error_code ignored;
      mark && std::filesystem::exists(*mark) && place_to_save(file) != file) {
    std::filesystem::create_directories(std::filesystem::absolute(file).parent_path(), ignored);
    std::filesystem::remove(file, ignored);
    std::filesystem::create_symlink(place_to_save(file), file, ignored);
  }
}

void together(ProcessGroup& group, const char* what, c10::function_ref<void()> work) {
  std::string problem;
  try {
    work();
  } catch (const std::exception&) {
    problem = concat(what, ": ", describe(std::current_exception()));
  }
  for (const std::string& message : group.all_gather({what}, problem)) {
    if (!message.empty()) {
      fail(message);
    }
  }
}

std::optional<Snapshot> read_together(ProcessGroup& group, const std::filesystem::path& file,
                                      bool may_be_absent) {
  std::optional<Snapshot> snapshot;
  together(group, kLoad, [&] {
    if (group.process() == 0 && (!may_be_absent || was_saved(file))) {
      snapshot = read_snapshot(place_to_read(file));
    }
  });
  if (group.alone()) {
    return snapshot;
  }

  const std::string outline =
      group.all_gather({kLoad}, snapshot ? outline_of(*snapshot) : "").front();
  if (outline.empty()) {
    return std::nullopt;
  }
  Snapshot shared;
  together(group, kLoad, [&] { shared = snapshot ? std::move(*snapshot) : from_outline(outline); });
  for (const auto& entry : shared.tensors) {
    group.broadcast(elements<std::byte>(entry.second), 0);
  }
  return shared;
}

}  // namespace detddp::detail
