#pragma once

// One file for all of a job's processes, which need not share a disk.

#include <c10/util/FunctionRef.h>

#include <filesystem>
#include <optional>

#include "checkpoint/snapshot_file.h"
#include "distributed/process_group.h"

namespace detddp::detail {

/// `file`, unless DETDDP_CHECKPOINT_FOLDER keeps a trial run away from the user's checkpoints.
std::filesystem::path place_to_save(const std::filesystem::path& file);
/// Likewise, but `file` itself if the trial run has not saved one.
std::filesystem::path place_to_read(const std::filesystem::path& file);

/// After a save. In `verify`'s overlay, where it harms nothing, it makes `file` a link to the trial
/// run's own, for a program that goes on to copy, rename or list its checkpoints.
void link_in_overlay(const std::filesystem::path& file);

/// Every process calls it. If `work` throws in any, all throw `Error` with the first one's message.
void together(ProcessGroup& group, const char* what, c10::function_ref<void()> work);

/// Process 0's file, in every process. Nothing if it does not exist and `may_be_absent`.
std::optional<Snapshot> read_together(ProcessGroup& group, const std::filesystem::path& file,
                                      bool may_be_absent);

}  // namespace detddp::detail
