#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>

namespace detddp::detail {

/// Throws `Error` unless this process may open so many connections. Gloo aborts when it runs out.
void check_descriptors(std::int64_t connections);

/// Opens /dev/null in place of a closed standard stream. A trace or a socket would get its number,
/// and then whatever the program prints.
void fill_standard_streams();

/// Makes a write to a closed socket an error, and not the end of the process. Gloo and c10d count
/// on Python, which ignores SIGPIPE.
void survive_sigpipe();

/// Keeps the sockets that are opened while it lives from this process's children. Gloo lets them be
/// inherited, and a child that outlived this process would hide its death from the peers.
class PrivateSockets {
 public:
  PrivateSockets();
  ~PrivateSockets();
  PrivateSockets(const PrivateSockets&) = delete;
  PrivateSockets& operator=(const PrivateSockets&) = delete;

 private:
  /// The inode behind each descriptor.
  std::map<int, ino_t> earlier_;
};

}  // namespace detddp::detail
