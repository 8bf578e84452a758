#include "support/wire.h"

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "support/dense.h"
#include "support/error.h"

namespace detddp::detail {
namespace {

enum Kind : std::uint8_t { Undefined, Dense, Sparse, Apart };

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

WireWriter& WireWriter::sizes(const at::Tensor& value) {
  integer(value.dim());
  for (const std::int64_t size : value.sizes()) {
    integer(size);
  }
  return *this;
}

WireWriter& WireWriter::form(const at::Tensor& value) {
  return integer(static_cast<std::int64_t>(value.scalar_type())).sizes(value);
}

WireWriter& WireWriter::tensor(const at::Tensor& value) {
  if (!value.defined()) {
    return integer(Undefined);
  }
  if (value.is_sparse()) {
    integer(Sparse).sizes(value).integer(value.is_coalesced() ? 1 : 0);
    return tensor(value._indices()).tensor(value._values());
  }
  if (apart_ != nullptr && !value.is_cpu()) {
    apart_->push_back(value);
    return integer(Apart).form(value);
  }
  integer(Dense).form(value);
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

std::vector<std::int64_t> WireReader::sizes() {
  std::vector<std::int64_t> shape(integer());
  std::ranges::generate(shape, [&] { return integer(); });
  return shape;
}

at::Tensor WireReader::form() {
  const auto type = static_cast<at::ScalarType>(integer());
  return at::empty(sizes(), at::dtype(type));
}

at::Tensor WireReader::tensor() {
  const std::int64_t kind = integer();
  if (kind == Undefined) {
    return {};
  }
  if (kind == Sparse) {
    const std::vector<std::int64_t> shape = sizes();
    const bool coalesced = integer() != 0;
    const at::Tensor indices = tensor();
    const at::Tensor values = tensor();
    return at::_sparse_coo_tensor_unsafe(indices, values, shape,
                                         values.options().layout(at::kSparse), coalesced);
  }
  if (kind == Apart) {
    const auto type = static_cast<at::ScalarType>(integer());
    const std::vector<std::int64_t> shape = sizes();
    const std::size_t size = c10::multiply_integers(shape) * c10::elementSize(type);
    const std::int64_t start = std::exchange(apart_read_, apart_read_ + apart_size(size));
    return apart_.narrow(0, start, static_cast<std::int64_t>(size)).view(type).view(shape);
  }
  at::Tensor value = form();
  std::ranges::copy(take(value.nbytes()), elements<char>(value).begin());
  return value;
}

}  // namespace detddp::detail
