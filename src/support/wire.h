#pragma once

// Small messages between the processes of one job, which run the same build. Not a stored format.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace detddp::detail {

class WireWriter {
 public:
  WireWriter& integer(std::int64_t value);
  WireWriter& text(std::string_view value);
  /// Dense, sparse or undefined.
  WireWriter& tensor(const at::Tensor& value);

  /// A dense tensor's dtype and shape, without its values.
  WireWriter& form(const at::Tensor& value);

  const std::string& bytes() const { return bytes_; }

 private:
  WireWriter& sizes(const at::Tensor& value);

  std::string bytes_;
};

class WireReader {
 public:
  explicit WireReader(std::string_view bytes) : rest_(bytes) {}

  bool done() const { return rest_.empty(); }
  std::int64_t integer();
  std::string_view text();
  at::Tensor tensor();
  /// An uninitialised tensor.
  at::Tensor form();

 private:
  std::string_view take(std::size_t size);
  std::vector<std::int64_t> sizes();

  std::string_view rest_;
};

}  // namespace detddp::detail
