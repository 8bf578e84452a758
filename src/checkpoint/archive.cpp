#include "checkpoint/archive.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "checkpoint/file_layout.h"
#include "support/dense.h"
#include "support/error.h"
#include "support/json.h"

namespace detddp::detail {
namespace {

constexpr const char* kSameParts =
    "; add the same parts, under the same names, as the run that saved it";

template <typename Map>
void store_once(Map& map, const std::string& key, const typename Map::mapped_type& value) {
  if (key == kMetadataKey || !map.emplace(as_utf8(key), value).second) {
    fail("two parts would be stored as \"", key, "\"; give one another name when you add it");
  }
}

}  // namespace

Archive::Archive(Snapshot snapshot, std::string file, c10::Device device)
    : snapshot_(std::move(snapshot)), file_(std::move(file)), device_(device) {}

bool Archive::has(const std::string& key, bool is_saved) const {
  return loading()
             ? snapshot_.values.contains(as_utf8(key)) || snapshot_.tensors.contains(as_utf8(key))
             : is_saved;
}

std::string Archive::peek(const std::string& key) const {
  const auto found = snapshot_.values.find(as_utf8(key));
  return found != snapshot_.values.end() ? found->second : "";
}

void Archive::refuse(const std::string& why) const {
  fail(file_.value_or("the checkpoint"), " ", why);
}

std::string Archive::serialize(const std::string& key, const std::string& value) {
  if (!loading()) {
    store_once(snapshot_.values, key, as_utf8(value));
    return as_utf8(value);
  }
  auto stored = snapshot_.values.extract(as_utf8(key));
  if (!stored) {
    refuse(concat("has no \"", key, "\"", kSameParts));
  }
  return std::move(stored.mapped());
}

at::Tensor Archive::serialize_dense(const std::string& key, const at::Tensor& value) {
  if (!loading()) {
    store_once(snapshot_.tensors, key, value);
    keys_.emplace(value.unsafeGetTensorImpl(), key);
    return value;
  }
  auto stored = snapshot_.tensors.extract(as_utf8(key));
  if (!stored) {
    refuse(concat("has no tensor \"", key, "\"; load it into the model that it was saved from"));
  }
  return taken_[stored.key()] = std::move(stored.mapped());
}

at::Tensor Archive::serialize(const std::string& key, const at::Tensor& value) {
  const bool dense =
      loading() ? snapshot_.tensors.contains(as_utf8(key)) : value.defined() && !value.is_sparse();
  if (dense) {
    return serialize_dense(key, value);
  }
  const bool saving_sparse = !loading() && value.defined();
  const std::string form = serialize(key, std::string(!saving_sparse         ? "undefined"
                                                      : value.is_coalesced() ? "coalesced"
                                                                             : "sparse"));
  if (form == "undefined") {
    return {};
  }
  const at::Tensor shape =
      serialize_dense(key + "/shape", saving_sparse ? at::tensor(value.sizes()) : at::Tensor());
  const at::Tensor indices =
      serialize_dense(key + "/indices", saving_sparse ? value._indices() : at::Tensor());
  const at::Tensor values =
      serialize_dense(key + "/values", saving_sparse ? value._values() : at::Tensor());
  if (!loading()) {
    return value;
  }
  const at::IntArrayRef sizes(shape.const_data_ptr<std::int64_t>(), shape.numel());
  at::_validate_sparse_coo_tensor_args(indices, values, sizes, form == "coalesced");
  return at::_sparse_coo_tensor_unsafe(indices, values, sizes, values.options().layout(at::kSparse),
                                       form == "coalesced");
}

void Archive::require(const std::string& key, const std::string& value) {
  if (const std::string stored = serialize(key, value); stored != as_utf8(value)) {
    refuse(concat("was saved with ", key, " = ", stored, ", but this run has ", value,
                  "; resume with the same, or take only its weights with load_weights"));
  }
}

std::string Archive::serialize_bytes(const std::string& key, const std::string& value) {
  const at::Tensor bytes = at::empty({std::ssize(value)}, at::kByte);
  std::ranges::copy(value, elements<char>(bytes).begin());
  const at::Tensor stored = serialize(key, bytes);
  if (!stored.defined() || stored.is_sparse() || stored.scalar_type() != at::kByte) {
    refuse(concat("has a \"", key, "\" of another type; add it as the type it was saved as"));
  }
  const auto content = elements<const char>(stored);
  return {content.begin(), content.end()};
}

std::size_t Archive::serialize_length(const std::string& key, std::size_t length) {
  length = serialize(key, length);
  if (loading() && length > keys_left()) {
    refuse(concat("has fewer items than \"", key, "\" says", kSameParts));
  }
  return length;
}

at::Tensor Archive::place(const std::string& key, at::Tensor value) {
  const bool is_dense = value.defined() && value.layout() == at::kStrided;
  if (has(key + "/order",
          is_dense && !value.is_contiguous() && value.is_non_overlapping_and_dense()) &&
      is_dense) {
    std::vector<std::int64_t> order(value.dim());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(),
                             [&](std::int64_t dim) { return value.stride(dim); });
    const Json stored = Json::parse(serialize(key + "/order", Json(order).dump()));
    if (loading()) {
      value = at::empty_permuted(value.sizes(), stored.get<std::vector<std::int64_t>>(),
                                 value.options())
                  .copy_(value)
                  .variable_data();  // No view, which zero_grad refuses.
    }
  }
  if (has(key + "/on GPU", value.defined() && !value.is_cpu()) &&
      serialize(key + "/on GPU", true) && loading()) {
    value = value.to(device_);
  }
  return value;
}

at::Tensor Archive::serialize_placed(const std::string& key, const at::Tensor& value) {
  values_.emplace(key, value);
  return place(key, serialize(key, value));
}

bool Archive::claim(const at::Tensor& target, const at::Tensor& stored) {
  const auto [first, is_first] = claims_.emplace(target.unsafeGetTensorImpl(), stored);
  return is_first || same_bits(first->second, stored);
}

at::Tensor Archive::serialize_shared(const std::string& key, const at::Tensor& value) {
  const auto first = keys_.find(value.unsafeGetTensorImpl());
  if (!has(key + "/same as", first != keys_.end())) {
    return serialize_placed(key, value);
  }
  const std::string other = serialize(key + "/same as", loading() ? "" : first->second);
  if (loading() && !taken_.contains(other)) {
    refuse(concat("has no tensor \"", other, "\"", kSameParts));
  }
  return place(key, loading() ? taken_.at(other) : value);
}

void Archive::on_commit(std::function<void()> change, Order order) {
  if (loading()) {
    changes_.emplace(order, std::move(change));
  }
}

void Archive::check_all_taken() const {
  if (!snapshot_.values.empty() || !snapshot_.tensors.empty()) {
    const std::string& key = snapshot_.values.empty() ? snapshot_.tensors.begin()->first
                                                      : snapshot_.values.begin()->first;
    refuse(concat("also holds \"", key, "\", which this run lacks", kSameParts));
  }
}

void Archive::commit() {
  for (const auto& change : std::exchange(changes_, {})) {
    change.second();
  }
}

}  // namespace detddp::detail
