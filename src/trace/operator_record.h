#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <unordered_map>
#include <vector>

#include "trace/operator_listener.h"

namespace detddp::detail {

/// Keeps the digest of each operator's results, and notes which tensors came from outside.
class OperatorRecord final : public OperatorListener {
 public:
  /// Words for the first operator that differs in `other`, or nothing if none does.
  std::string first_difference(const OperatorRecord& other) const;
  /// The tensors that operators read, that none of them returned before, and that still live.
  std::vector<at::Tensor> outside_tensors() const;
  bool returned(std::uintptr_t tensor_address) const;
  /// Whether it came from outside, even if it is gone now.
  bool read(std::uintptr_t tensor_address) const;

 private:
  struct Seen {
    /// Keeps its address from being used again.
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
    bool is_result;
  };
  struct Call {
    std::string name;
    std::string digest;

    bool operator==(const Call&) const = default;
  };

  void before(const at::RecordFunction& call) override;
  void after(const at::RecordFunction& call, bool is_outermost) override;
  void see(const at::Tensor& tensor, bool is_result);

  std::unordered_map<std::uintptr_t, Seen> seen_;
  std::vector<Call> calls_;
};

}  // namespace detddp::detail
