#include "support/wire.h"

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <vector>

#include "support/dense.h"
#include "support/error.h"

namespace detddp::detail {
namespace {

constexpr std::int64_t kUndefined = -1;
constexpr std::int64_t kSparse = -2;

}  // namespace

WireWriter& WireWriter::integer(std::int64_t value) {
  bytes_.append(reinterpret_cast<const char*>(&value), sizeof(value));
  return *this;
}

WireWriter& WireWriter::text(std::string_view value) {
  integer(std::ssize(value));
  bytes_.append(value);
  return *this;
}

WireWriter& WireWriter::tensor(const at::Tensor& value) {
  if (!value.defined()) {
    return integer(kUndefined);
  }
  integer(value.is_sparse() ? kSparse : static_cast<std::int64_t>(value.scalar_type()));
  integer(value.dim());
  for (const std::int64_t size : value.sizes()) {
    integer(size);
  }
  if (value.is_sparse()) {
    return integer(value.is_coalesced() ? 1 : 0).tensor(value._indices()).tensor(value._values());
  }
  const at::Tensor dense = row_major(value);
  const auto content = elements<const char>(dense);
  bytes_.append(content.begin(), content.end());
  return *this;
}

std::string_view WireReader::take(std::size_t size) {
  if (size > rest_.size()) {
    fail("a message from another process is cut short; run the same build in every process");
  }
  const std::string_view taken = rest_.substr(0, size);
  rest_.remove_prefix(size);
  return taken;
}

std::int64_t WireReader::integer() {
  std::int64_t value = 0;
  std::ranges::copy(take(sizeof(value)), reinterpret_cast<char*>(&value));
  return value;
}

std::string_view WireReader::text() { return take(integer()); }

at::Tensor WireReader::tensor() {
  const std::int64_t kind = integer();
  if (kind == kUndefined) {
    return {};
  }
  std::vector<std::int64_t> sizes(integer());
  std::ranges::generate(sizes, [&] { return integer(); });
  if (kind == kSparse) {
    const bool coalesced = integer() != 0;
    const at::Tensor indices = tensor();
    const at::Tensor values = tensor();
    return at::_sparse_coo_tensor_unsafe(indices, values, sizes,
                                         values.options().layout(at::kSparse), coalesced);
  }
  at::Tensor value = at::empty(sizes, at::dtype(static_cast<at::ScalarType>(kind)));
  std::ranges::copy(take(value.nbytes()), elements<char>(value).begin());
  return value;
}

}  // namespace detddp::detail
