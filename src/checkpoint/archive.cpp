#include "checkpoint/archive.h"

#include <ATen/ATen.h>

#include <utility>

#include "checkpoint/file_layout.h"
#include "support/error.h"

namespace detddp::detail {
namespace {

constexpr const char* kSameParts =
    "; add the same parts, under the same names, as the run that saved it";

template <typename Map>
void store_once(Map& map, const std::string& key, const typename Map::mapped_type& value) {
  if (key == kMetadataKey || !map.emplace(key, value).second) {
    fail("two parts would be stored as \"", key, "\"; give one another name when you add it");
  }
}

}  // namespace

Archive::Archive(Snapshot snapshot, std::string file)
    : snapshot_(std::move(snapshot)), file_(std::move(file)) {}

void Archive::refuse(const std::string& why) const {
  fail(file_.value_or("the checkpoint"), " ", why);
}

std::string Archive::serialize(const std::string& key, const std::string& value) {
  if (!loading()) {
    store_once(snapshot_.values, key, value);
    return value;
  }
  auto stored = snapshot_.values.extract(key);
  if (!stored) {
    refuse(concat("has no \"", key, "\"", kSameParts));
  }
  return std::move(stored.mapped());
}

at::Tensor Archive::serialize_dense(const std::string& key, const at::Tensor& value) {
  if (!loading()) {
    store_once(snapshot_.tensors, key, value);
    return value;
  }
  auto stored = snapshot_.tensors.extract(key);
  if (!stored) {
    refuse(concat("has no tensor \"", key, "\"; load it into the model that it was saved from"));
  }
  return std::move(stored.mapped());
}

at::Tensor Archive::serialize(const std::string& key, const at::Tensor& value) {
  const bool dense =
      loading() ? snapshot_.tensors.contains(key) : value.defined() && !value.is_sparse();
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
  if (const std::string stored = serialize(key, value); stored != value) {
    refuse(concat("was saved with ", key, " = ", stored, ", but this run has ", value,
                  "; resume with the same, or take only its weights with load_weights"));
  }
}

void Archive::weights(const std::string& key, const at::Tensor& tensor) {
  const at::Tensor stored = serialize_dense(key, tensor);
  if (stored.sizes() != tensor.sizes() || stored.dtype() != tensor.dtype()) {
    refuse(concat("has \"", key, "\" as ", stored.scalar_type(), " ", stored.sizes(),
                  ", but the model's is ", tensor.scalar_type(), " ", tensor.sizes(),
                  "; load it into the model that it was saved from"));
  }
  on_commit([tensor, stored] { tensor.detach().copy_(stored); });
}

void Archive::on_commit(std::function<void()> change) {
  if (loading()) {
    changes_.push_back(std::move(change));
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
    change();
  }
}

}  // namespace detddp::detail
