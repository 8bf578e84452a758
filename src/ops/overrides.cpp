#include "ops/overrides.h"

#include <algorithm>
#include <atomic>
#include <list>
#include <map>
#include <mutex>
#include <string>
#include <unordered_map>
#include <utility>

namespace detddp::detail {
namespace {

// A list that only grows, so that calls walk it without a lock.
class OverrideChain : public c10::OperatorKernel {
 public:
  void push(Override override) { first_ = new Link{std::move(override), first_}; }

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) const {
    keys = keys &
           c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
    if (keys.highestBackendKey() != c10::BackendComponent::MetaBit) {
      for (const Link* link = first_; link != nullptr; link = link->next) {
        if (link->override(op, keys, *stack)) {
          return;
        }
      }
    }
    op.redispatchBoxed(keys, stack);
  }

 private:
  struct Link {
    Override override;
    const Link* next;
  };

  std::atomic<const Link*> first_ = nullptr;
};

struct OverrideRegistry {
  // Never freed: other threads may still be dispatching when static objects are destroyed.
  static OverrideRegistry& instance() {
    static auto* const registry = new OverrideRegistry();
    return *registry;
  }

  void impl(const std::string& space, const std::string& name, c10::DispatchKey key,
            torch::CppFunction kernel) {
    libraries.try_emplace(space, torch::Library::IMPL, space, std::nullopt, __FILE__, __LINE__)
        .first->second.impl(name.c_str(), torch::dispatch(key, std::move(kernel)));
  }

  std::mutex mutex;
  /// By namespace.
  std::map<std::string, torch::Library> libraries;
  std::list<torch::Library> fallbacks;
  std::unordered_map<c10::OperatorName, OverrideChain*> chains;
};

}  // namespace

std::vector<c10::OperatorHandle> overridable_operators() {
  OverrideRegistry& registry = OverrideRegistry::instance();
  const std::scoped_lock lock(registry.mutex);
  auto& dispatcher = c10::Dispatcher::singleton();
  std::vector<c10::OperatorHandle> operators;
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (op && (!op->hasKernelForDispatchKey(c10::DispatchKey::BackendSelect) ||
               registry.chains.contains(name))) {
      operators.push_back(*op);
    }
  }
  return operators;
}

void add_override(const c10::OperatorHandle& op, Override override) {
  OverrideRegistry& registry = OverrideRegistry::instance();
  const std::scoped_lock lock(registry.mutex);
  const c10::OperatorName& name = op.operator_name();
  if (const auto found = registry.chains.find(name); found != registry.chains.end()) {
    found->second->push(std::move(override));
    return;
  }
  auto chain = std::make_unique<OverrideChain>();
  chain->push(std::move(override));
  registry.chains.emplace(name, chain.get());
  registry.impl(std::string(name.getNamespace().value_or("")), c10::toString(name),
                c10::DispatchKey::BackendSelect,
                torch::CppFunction::makeFromBoxedFunctor(std::move(chain)));
}

void replace_kernel(const std::string& name, c10::DispatchKey key, torch::CppFunction kernel) {
  OverrideRegistry& registry = OverrideRegistry::instance();
  const std::scoped_lock lock(registry.mutex);
  registry.impl("aten", name, key, std::move(kernel));
}

void set_fallback(c10::DispatchKey key, torch::CppFunction kernel) {
  OverrideRegistry& registry = OverrideRegistry::instance();
  const std::scoped_lock lock(registry.mutex);
  registry.fallbacks.emplace_back(torch::Library::IMPL, "_", key, __FILE__, __LINE__)
      .fallback(std::move(kernel));
}

void return_results(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                    std::vector<c10::IValue> results) {
  torch::jit::drop(stack, op.schema().arguments().size());
  std::ranges::move(results, std::back_inserter(stack));
}

}  // namespace detddp::detail
