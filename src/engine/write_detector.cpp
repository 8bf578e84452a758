#include "engine/write_detector.h"

#include <c10/core/impl/COW.h>
#include <c10/util/flat_hash_map.h>

#include <mutex>

namespace detddp::detail {

std::uint64_t count_writes(const at::Tensor& tensor) {
  // By storage and not by caller: of two modules that share a weight, each must see a write.
  static ska::flat_hash_map<const void*, std::uint64_t> counts;
  static std::uint64_t last = 0;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  std::uint64_t& count = counts[tensor.storage().unsafeGetStorageImpl()];
  if (!c10::impl::cow::is_cow_data_ptr(tensor.storage().data_ptr())) {
    count = ++last;
  }
  return (count << 24U) + (tensor.is_inference() ? 0 : tensor._version());
}

void watch_writes(const at::Tensor& tensor) {
  c10::impl::cow::lazy_clone_storage(*tensor.storage().unsafeGetStorageImpl());
}

void stop_watching_writes(const at::Tensor& tensor) { tensor.storage().mutable_data(); }

}  // namespace detddp::detail
