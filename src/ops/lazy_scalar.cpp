#include "ops/lazy_scalar.h"

#include <ATen/ScalarOps.h>
#include <c10/core/CPUAllocator.h>

#include <limits>

#include "ops/overrides.h"

namespace detddp::detail {
namespace {

// LibTorch reserves it for tensors whose values come later, and has no kernels for it.
constexpr c10::DispatchKey kLazyKey = c10::DispatchKey::DeferredInit;

// It belongs to the storage, so that views and detached tensors find it too.
struct LazyMemory {
  static void release(void* memory) { delete static_cast<LazyMemory*>(memory); }

  std::mutex mutex;
  std::optional<Lazy<double>> source;
  alignas(64) double value = std::numeric_limits<double>::quiet_NaN();
};

void materialize(const c10::Storage& storage) {
  if (auto* memory = storage.data_ptr().cast_context<LazyMemory>(LazyMemory::release)) {
    const std::scoped_lock lock(memory->mutex);
    if (memory->source) {
      memory->value = memory->source->get();
      memory->source.reset();
    }
  }
}

// For what reads the memory without an operator, as `data_ptr` and `torch::save` do.
struct LazyImpl final : c10::TensorImpl {
  using TensorImpl::TensorImpl;

  bool has_storage() const override { return static_cast<bool>(storage()); }
  const c10::Storage& storage() const override {
    materialize(storage_);
    return storage_;
  }
};

void materialize_argument(const c10::IValue& argument) {
  if (argument.isList()) {
    std::ranges::for_each(argument.toListRef(), materialize_argument);
  } else if (argument.isTensor() && argument.toTensor().key_set().has(kLazyKey)) {
    materialize(argument.toTensor().storage());
  }
}

void materialize_arguments(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                           torch::jit::Stack* stack) {
  std::ranges::for_each(torch::jit::last(*stack, op.schema().arguments().size()),
                        materialize_argument);
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kLazyKey), stack);
}

}  // namespace

at::Tensor lazy_scalar(Lazy<double> value) {
  if (value.is_immediate()) {
    return at::detail::scalar_tensor_static(value.get(), at::kDouble, at::kCPU);
  }
  static std::once_flag once;
  std::call_once(once, [] {
    set_fallback(kLazyKey, torch::CppFunction::makeFromBoxedFunction<materialize_arguments>());
  });
  auto* memory = new LazyMemory{.source = std::move(value)};
  c10::Storage storage(c10::Storage::use_byte_size_t(), sizeof(double),
                       {&memory->value, memory, LazyMemory::release, c10::kCPU},
                       c10::GetDefaultCPUAllocator(), /*resizable=*/true);
  auto scalar = at::detail::make_tensor<LazyImpl>(
      std::move(storage), c10::DispatchKeySet({c10::DispatchKey::CPU, kLazyKey}),
      caffe2::TypeMeta::Make<double>());
  scalar.unsafeGetTensorImpl()->set_sizes_contiguous({});
  return scalar;
}

}  // namespace detddp::detail
