#include "engine/stored_views.h"

namespace detddp::detail {

void StoredViews::add(const at::Tensor& own, const at::Tensor& original, const at::Tensor& value) {
  const c10::Storage& storage = own.storage();
  // If the original has no view, whatever shares the copy's memory is not the module's.
  if (storage.use_count() > 1 && original.storage().use_count() > 1 &&
      !storage.is_alias_of(value.storage()) && own.device() == value.device() &&
      own.dtype() == value.dtype() && own.strides() == value.strides() &&
      own.storage_offset() == value.storage_offset() &&
      storage.nbytes() == value.storage().nbytes()) {
    aliases_.emplace_back(storage, value.storage());
    refresh();
  }
}

void StoredViews::refresh() const {
  for (const auto& [own, shown] : aliases_) {
    if (own.data() != shown.data() && own.nbytes() <= shown.nbytes()) {
      own.set_data_ptr_noswap({shown.mutable_data(), new c10::Storage(shown),
                               [](void* owner) { delete static_cast<c10::Storage*>(owner); },
                               shown.device()});
    }
  }
}

}  // namespace detddp::detail
