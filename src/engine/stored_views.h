#pragma once

#include <ATen/core/Tensor.h>

#include <utility>
#include <vector>

namespace detddp::detail {

/// A module may keep a view of a parameter or buffer in a member, as in `decoder = weight.t()`. A
/// copy's tensor gets other memory, which such a view would not follow. So the storage that the
/// view is left with is pointed at the wrapped module's memory.
class StoredViews {
 public:
  /// Call it before the copy's tensor `own` is given other memory. `value` is `original`, or its
  /// copy on another GPU.
  void add(const at::Tensor& own, const at::Tensor& original, const at::Tensor& value);
  /// For a storage that has been resized in place since.
  void refresh() const;

 private:
  /// A copy's storage, and the one whose memory it shows.
  std::vector<std::pair<c10::Storage, c10::Storage>> aliases_;
};

}  // namespace detddp::detail
