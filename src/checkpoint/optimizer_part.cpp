#include "checkpoint/optimizer_part.h"

#include <c10/util/Type.h>

#include <algorithm>
#include <cstdio>
#include <ranges>
#include <set>

#include "checkpoint/optimizer_fields.h"
#include "checkpoint/torch_archive.h"
#include "support/error.h"

namespace detddp::detail {
namespace {

using torch::serialize::OutputArchive;

constexpr const char* kNameTheState =
    "; add it with OptimizerAdapter().param_state<YourState>(), or override its save and load";

// LibTorch's base classes throw from what a derived one has not overridden.
bool is_overridden(c10::function_ref<void()> call) {
  try {
    call();
    return true;
  } catch (const c10::Error&) {
    if (const std::string message = describe(std::current_exception());
        message.find("You must override") == std::string::npos) {
      throw;
    }
    return false;
  }
}

// All that the `save` of LibTorch's optimizers writes.
bool is_stock_save(const std::vector<std::string>& keys) {
  return keys == std::vector<std::string>{"pytorch_version", "state", "param_groups"};
}

}  // namespace

OptimizerPart::OptimizerPart(torch::optim::Optimizer& optimizer, OptimizerAdapter adapter,
                             std::string key, Diagnostics& diagnostics)
    : optimizer_(&optimizer),
      adapter_(std::move(adapter)),
      key_(std::move(key)),
      diagnostics_(&diagnostics),
      kind_(find_kind(optimizer)) {
  if (auto* stateful = dynamic_cast<Stateful*>(&optimizer);
      stateful != nullptr && !adapter_.members()) {
    adapter_.members([stateful](StateDict& state) { stateful->state_dict(state); });
  }
  if (OutputArchive saved = own_save(); kind_ == nullptr && adapter_.make_state() == nullptr &&
                                        !adapter_.members() && keys_of(saved).empty()) {
    fail("Checkpoint::add: ", type_name(),
         " is not one of LibTorch's optimizers, so its state is unknown", kNameTheState);
  }
}

std::string OptimizerPart::type_name() const { return c10::demangle(typeid(*optimizer_).name()); }

// Empty for one of LibTorch's own.
OutputArchive OptimizerPart::own_save() const {
  OutputArchive saved;
  if (kind_ == nullptr || *kind_->optimizer_type != typeid(*optimizer_)) {
    is_overridden([&] { optimizer_->save(saved); });
  }
  return saved;
}

bool OptimizerPart::has_unknown_state() const {
  return adapter_.make_state() == nullptr &&
         std::ranges::any_of(optimizer_->state(), [&](const auto& entry) {
           const auto* state = entry.second.get();
           return state != nullptr && (kind_ == nullptr || typeid(*state) != *kind_->state_type);
         });
}

// This optimizer's groups, and then what training added to the file's.
OptimizerPart::Groups OptimizerPart::groups_in(const Archive& archive,
                                               const std::vector<NamedTensor>& weights) const {
  Groups groups(optimizer_->param_groups());
  if (!archive.loading()) {
    return groups;
  }
  std::set<const void*> held;
  for (const auto& group : groups) {
    for (const at::Tensor& parameter : group.params()) {
      held.insert(parameter.unsafeGetTensorImpl());
    }
  }
  std::map<std::size_t, std::pair<std::size_t, at::Tensor>> added;
  const auto add_if_placed = [&](const std::string& key, const at::Tensor& parameter) {
    std::size_t number = 0;
    std::size_t group = 0;
    // NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion): `visit` requires the text.
    if (std::sscanf(archive.peek(key).c_str(), "number %zu, in group %zu", &number, &group) == 2 &&
        parameter.defined() && held.insert(parameter.unsafeGetTensorImpl()).second) {
      added.try_emplace(number, group, parameter);
    }
  };
  for (const auto& [name, parameter] : weights) {
    add_if_placed(concat(key_, "/", name, "/place"), parameter);
  }
  for (const auto& [name, value] : archive.values()) {
    add_if_placed(concat(key_, "/holds ", name), value);
  }
  const auto count = from_text<std::size_t>(archive.peek(key_ + "/groups")).value_or(0);
  while (groups.size() < std::min(count, archive.keys_left())) {
    groups.emplace_back(std::vector<at::Tensor>(), optimizer_->defaults().clone());
  }
  for (const auto& [group, parameter] : added | std::views::values) {
    groups.at(std::min(group, groups.size() - 1)).params().push_back(parameter);
  }
  return groups;
}

void OptimizerPart::visit_options(Archive& archive, const std::string& key,
                                  torch::optim::OptimizerOptions& options) const {
  if (kind_ != nullptr) {
    archive_options(archive, key, *kind_, options);
    return;
  }
  if (OutputArchive saved; archive.has(key, is_overridden([&] { options.serialize(saved); }))) {
    if (archive.loading()) {
      archive.on_commit(
          [&options, input = load_torch_archive(archive, key)] { options.serialize(*input); });
    } else {
      save_torch_archive(archive, key, saved);
    }
  } else if (!archive.loading()) {
    diagnostics_->notify("options of " + key_,
                         concat("Checkpoint::save: of the options of ", type_name(),
                                ", only the rate is saved; if training changes others, or adds "
                                "a group with others, a resumed run will have other bits, so "
                                "override both forms of their serialize"));
  }
  // A scheduler changes it, whether or not `serialize` has it.
  if (double rate = 0; archive.has(key + "/lr", is_overridden([&] { rate = options.get_lr(); }))) {
    archive.on_commit([&options, stored = archive.serialize(key + "/lr", rate)] {
      if (stored != options.get_lr()) {
        options.set_lr(stored);
      }
    });
  }
}

void OptimizerPart::visit_state(Archive& archive, const std::string& key,
                                const at::Tensor& parameter) const {
  void* const id = parameter.unsafeGetTensorImpl();
  auto& states = optimizer_->state();
  if (!archive.serialize(key + "/has state", states.count(id) > 0 && states.at(id))) {
    archive.on_commit([&states, id] { states.erase(id); });
    return;
  }
  const bool is_own = archive.has(key + "/state", adapter_.make_state() != nullptr);
  if (!archive.loading()) {
    if (OutputArchive saved; !is_own) {
      archive_state(archive, key, *kind_, *states.at(id), parameter);
    } else if (is_overridden([&] { states.at(id)->serialize(saved); })) {
      save_torch_archive(archive, key + "/state", saved);
    } else {
      fail("the per-parameter state of ", type_name(), " has no serialize; override both forms");
    }
    return;
  }
  if (is_own ? adapter_.make_state() == nullptr : kind_ == nullptr) {
    archive.refuse(concat("has state of ", type_name(), " whose type is unknown", kNameTheState));
  }
  const auto state = std::make_shared<std::unique_ptr<torch::optim::OptimizerParamState>>(
      is_own ? adapter_.make_state()() : kind_->make_state());
  if (is_own) {
    (*state)->serialize(*load_torch_archive(archive, key + "/state"));
  } else {
    archive_state(archive, key, *kind_, **state, parameter);
  }
  archive.on_commit([&states, id, state] { states[id] = std::move(*state); });
}

void OptimizerPart::visit_own_save(Archive& archive,
                                   const std::map<std::string, std::string>& numbers) const {
  OutputArchive saved = own_save();
  const std::vector<std::string> keys = keys_of(saved);
  const bool adds_state =
      !keys.empty() && (!is_stock_save(keys) || kind_ == nullptr || has_unknown_state());
  const std::string key = key_ + "/saved";
  if (archive.has(key, adds_state)) {
    if (archive.loading()) {
      // Before the fields, since LibTorch's load() loses their strides.
      archive.on_commit([optimizer = optimizer_,
                         input = load_torch_archive(archive, key)] { optimizer->load(*input); },
                        Archive::Order::Early);
    } else {
      save_torch_archive(archive, key, saved, numbers);
    }
  } else if (archive.loading()) {
    if (adds_state) {
      diagnostics_->notify("no members of " + key_,
                           concat("Checkpoint::load: the file lacks what ", type_name(),
                                  "::save writes, so those members start afresh"));
    }
  } else if (has_unknown_state()) {
    fail(type_name(), " holds per-parameter state of a type of its own", kNameTheState);
  } else if (!adapter_.members() &&
             (kind_ == nullptr || *kind_->optimizer_type != typeid(*optimizer_))) {
    diagnostics_->notify(
        "members of " + key_,
        concat(
            "Checkpoint::save: only the options and state() of ", type_name(),
            " are saved; if training changes other members, a resumed run will have other bits, so "
            "derive it from detddp::Stateful, or add it with OptimizerAdapter().members(...)"));
  }
}

void OptimizerPart::visit(Archive& archive, const std::vector<NamedTensor>& weights) const {
  archive.require(key_ + "/kind", kind_ != nullptr ? kind_->name : "custom");
  const auto groups = std::make_shared<Groups>(groups_in(archive, weights));
  archive.require(key_ + "/groups", concat(groups->size()));
  // The options objects that exist stay, since a program may hold references to them.
  Groups& own = optimizer_->param_groups();
  archive.on_commit(
      [&own, groups] {
        for (std::size_t index = 0; index < groups->size(); ++index) {
          if (index < own.size()) {
            own[index].params() = (*groups)[index].params();
          } else {
            own.push_back(std::move((*groups)[index]));
          }
        }
      },
      Archive::Order::Early);

  std::map<const void*, std::string> names;
  for (const auto& [name, parameter] : weights) {
    names.emplace(parameter.unsafeGetTensorImpl(), name);
  }
  std::map<const void*, std::string> values;
  for (const auto& [name, value] : archive.values()) {
    values.emplace(value.unsafeGetTensorImpl(), concat(key_, "/holds ", name));
  }
  const std::string left_to_save = key_ + "/state is in saved";
  const bool skips_state =
      archive.has(left_to_save, has_unknown_state()) && archive.serialize(left_to_save, true);
  // LibTorch's save() names a parameter by its address, which would differ from run to run.
  std::map<std::string, std::string> numbers;
  for (std::size_t index = 0; index < groups->size(); ++index) {
    visit_options(archive, concat(key_, "/group ", index),
                  (index < own.size() ? own : *groups)[index].options());
    for (const at::Tensor& parameter : (*groups)[index].params()) {
      const void* const id = parameter.unsafeGetTensorImpl();
      const std::size_t number = numbers.size();
      if (!numbers.emplace(concat(reinterpret_cast<std::uintptr_t>(id)), concat(number)).second) {
        continue;
      }
      const std::string key =
          concat(key_, "/", names.contains(id) ? names.at(id) : concat("#", number));
      const std::string place =
          concat("number ", number, ", in group ", index, ", of shape ", parameter.sizes());
      archive.require(key + "/place", place);
      // A tensor outside any module, such as a temperature, is known by the value that it was added
      // as.
      if (const auto value = values.find(id);
          value != values.end() && archive.has(value->second, true)) {
        archive.require(value->second, place);
      }
      if (!skips_state) {
        visit_state(archive, key, parameter);
      }
    }
  }
  visit_own_save(archive, numbers);
  if (adapter_.members()) {
    StateDict state(archive, key_ + "/members/");
    adapter_.members()(state);
  }
}

}  // namespace detddp::detail
