#include "trace/operator_record.h"

#include <algorithm>

#include "support/error.h"
#include "trace/hasher.h"

namespace detddp::detail {

void OperatorRecord::see(const at::Tensor& tensor, bool is_result) {
  seen_.try_emplace(reinterpret_cast<std::uintptr_t>(tensor.unsafeGetTensorImpl()),
                    Seen{decltype(Seen::tensor)(tensor.getIntrusivePtr()), is_result});
}

void OperatorRecord::before(const at::RecordFunction& call) {
  for (const c10::IValue& input : call.inputs()) {
    for_each_tensor(input, [&](const at::Tensor& tensor) { see(tensor, /*is_result=*/false); });
  }
}

void OperatorRecord::after(const at::RecordFunction& call, bool is_outermost) {
  const bool has_values =
      is_outermost && std::string_view(call.name()).find("empty") == std::string_view::npos;
  Hasher hasher;
  for (const c10::IValue& output : call.outputs()) {
    for_each_tensor(output, [&](const at::Tensor& tensor) {
      see(tensor, /*is_result=*/true);
      // A view may show a whole data set, or many times its memory.
      if (has_values && !tensor.is_view() && !tensor.is_quantized()) {
        hasher.tensor(tensor);
      }
    });
  }
  if (is_outermost) {
    calls_.push_back({call.name(), hasher.hex()});
  }
}

std::string OperatorRecord::first_difference(const OperatorRecord& other) const {
  const auto [own, others] = std::ranges::mismatch(calls_, other.calls_);
  if (own == calls_.end() && others == other.calls_.end()) {
    return {};
  }
  return concat("operator ", own - calls_.begin() + 1, ", ",
                own != calls_.end() ? own->name : others->name);
}

std::vector<at::Tensor> OperatorRecord::outside_tensors() const {
  std::vector<at::Tensor> tensors;
  for (const auto& [address, seen] : seen_) {
    if (auto tensor = seen.tensor.lock(); tensor && !seen.is_result) {
      tensors.emplace_back(std::move(tensor));
    }
  }
  return tensors;
}

bool OperatorRecord::read(std::uintptr_t tensor_address) const {
  return seen_.contains(tensor_address) && !returned(tensor_address);
}

bool OperatorRecord::returned(std::uintptr_t tensor_address) const {
  const auto found = seen_.find(tensor_address);
  return found != seen_.end() && found->second.is_result;
}

}  // namespace detddp::detail
