#pragma once

// Feeds any bytes to the readers of users' files. Only `Error` may come out, and it is caught.
// Each returns whether the bytes were accepted.

#include <string>

namespace detddp::test {

/// With `mend_checksum`, damage gets past the checksum to the code behind it.
bool read_as_checkpoint(std::string bytes, bool mend_checksum);

/// Compares the bytes, as a trace, with `other`, and words the result.
bool read_as_trace(const std::string& bytes, const std::string& other);

/// As images, and then as labels.
bool read_as_idx(const std::string& bytes);

/// The index of a sharded model. Throws if it accepts a file outside the index's folder.
bool read_as_index(const std::string& bytes);

}  // namespace detddp::test
