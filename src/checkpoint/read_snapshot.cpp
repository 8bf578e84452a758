#include "checkpoint/safetensors_file.h"
#include "checkpoint/snapshot_file.h"

namespace detddp::detail {

Snapshot read_snapshot(const std::filesystem::path& path) {
  const SafetensorsFile file(path);
  return {file.metadata(), file.read_all()};
}

}  // namespace detddp::detail
