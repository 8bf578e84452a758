#include "cli/overlay.h"

#include <fcntl.h>
#include <mntent.h>
#include <sched.h>
#include <sys/mount.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <map>
#include <vector>

#include "support/error.h"
#include "support/file.h"

namespace detddp::cli {
namespace {

using detail::concat;
using Path = std::filesystem::path;

// mount_setattr(2), of Linux 5.12, which older C libraries do not declare.
bool set_read_only(const Path& mount_point, bool is_read_only, bool with_submounts = false) {
  constexpr long kMountSetattr = 442;
  constexpr unsigned kRecursive = 0x8000;
  const std::array<std::uint64_t, 4> set_and_clear = {is_read_only ? 1U : 0U,
                                                      is_read_only ? 0U : 1U};
  return syscall(kMountSetattr, AT_FDCWD, mount_point.c_str(), with_submounts ? kRecursive : 0,
                 set_and_clear.data(), sizeof(set_and_clear)) == 0;
}

// Anyone but root needs a user namespace for that, and stays the same user in it.
bool unshare_mounts() {
  if (unshare(CLONE_NEWNS) == 0) {
    return true;
  }
  const auto set = [](const char* file, const std::string& line) {
    return static_cast<bool>(std::ofstream(file) << line << std::flush);
  };
  const uid_t user = geteuid();
  const gid_t group = getegid();
  return unshare(CLONE_NEWUSER | CLONE_NEWNS) == 0 && set("/proc/self/setgroups", "deny") &&
         set("/proc/self/uid_map", concat(user, " ", user, " 1")) &&
         set("/proc/self/gid_map", concat(group, " ", group, " 1"));
}

// Each one's type of file system, by its path.
std::map<std::string, std::string> mount_points() {
  std::map<std::string, std::string> types;
  if (FILE* table = setmntent("/proc/self/mounts", "r")) {
    while (const mntent* entry = getmntent(table)) {
      types[entry->mnt_dir] = entry->mnt_type;
    }
    endmntent(table);
  }
  return types;
}

// An overlay would hide the mounts below it, so these are the largest folders that have none.
void find_folders(const std::string& folder, const std::map<std::string, std::string>& mounts,
                  std::vector<Path>& found) {
  // Devices and sockets do not work through an overlay, and looking into autofs would mount it.
  if (folder == "/proc" || folder == "/sys" || folder == "/dev" || folder == "/run" ||
      (mounts.contains(folder) && mounts.at(folder) == "autofs")) {
    return;
  }
  const std::string inside = folder + "/";
  if (const auto below = mounts.upper_bound(inside);
      below == mounts.end() || !below->first.starts_with(inside)) {
    found.emplace_back(folder);
    return;
  }
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(inside, ignored)) {
    if (std::filesystem::is_directory(entry.symlink_status(ignored))) {
      find_folders(entry.path(), mounts, found);
    }
  }
}

// A mount's options cannot hold every path, and the path itself may be covered by then.
Path path_of(const detail::File& folder) { return concat("/proc/self/fd/", folder.descriptor()); }

bool cover(const Path& folder, const Path& layer) try {
  std::filesystem::create_directories(layer / "work");
  std::filesystem::create_directory(layer / "upper");
  std::filesystem::permissions(layer / "upper", std::filesystem::status(folder).permissions());
  const detail::File lower(folder, O_PATH | O_DIRECTORY);
  const std::string options =
      concat("lowerdir=", path_of(lower).string(), ",upperdir=", layer.string(),
             "/upper,workdir=", layer.string(), "/work,userxattr");
  return mount("overlay", folder.c_str(), "overlay", 0, options.c_str()) == 0;
} catch (const std::exception&) {
  return false;
}

}  // namespace

bool enter_overlay(const Path& writable) {
  if (!unshare_mounts() || mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) != 0) {
    return false;
  }
  std::vector<Path> folders = {"/dev/shm"};
  find_folders("", mount_points(), folders);

  const Path layers = writable / "layers";
  std::filesystem::create_directories(layers);
  if (!set_read_only("/", true, /*with_submounts=*/true) || !set_read_only("/proc", false) ||
      mount("tmpfs", layers.c_str(), "tmpfs", 0, nullptr) != 0) {
    return false;
  }
  const detail::File kept(writable, O_PATH | O_DIRECTORY);
  const detail::File in_memory(layers, O_PATH | O_DIRECTORY);
  std::size_t covered = 0;
  for (std::size_t number = 0; const Path& folder : folders) {
    covered += cover(folder, path_of(in_memory) / concat(number++)) ? 1 : 0;
  }
  const std::ofstream mark(overlay_mark(writable));
  return covered > 0 &&
         mount(path_of(kept).c_str(), writable.c_str(), nullptr, MS_BIND, nullptr) == 0 &&
         set_read_only(writable, false);
}

}  // namespace detddp::cli
