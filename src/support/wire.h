#pragma once

// Small messages between the processes of one job, which run the same build. Not a stored format.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace detddp::detail {

/// Values that travel apart from a message lie end to end, each at a multiple of this many bytes.
inline constexpr std::int64_t kApartAlignment = 16;

inline std::int64_t apart_size(std::size_t bytes) {
  return (static_cast<std::int64_t>(bytes) + kApartAlignment - 1) / kApartAlignment *
         kApartAlignment;
}

class WireWriter {
 public:
  WireWriter() = default;
  /// Of a dense tensor on a GPU it writes only the form, and adds the tensor to `apart`.
  explicit WireWriter(std::vector<at::Tensor>& apart) : apart_(&apart) {}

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
  std::vector<at::Tensor>* apart_ = nullptr;
};

class WireReader {
 public:
  /// A tensor whose values travelled apart is a view of `apart`, which is bytes on any device.
  explicit WireReader(std::string_view bytes, at::Tensor apart = {})
      : rest_(bytes), apart_(std::move(apart)) {}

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
  at::Tensor apart_;
  std::int64_t apart_read_ = 0;
};

}  // namespace detddp::detail
