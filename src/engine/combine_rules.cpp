#include "engine/combine_rules.h"

#include <algorithm>
#include <array>
#include <vector>

#include "support/error.h"

namespace detddp::detail {

CombineRules::CombineRules(const ModuleAdapter& module, const ParameterSet& originals,
                           const std::map<std::string, Combine>& by_name) {
  std::vector<std::pair<std::string, Combine>> given(by_name.begin(), by_name.end());
  std::ranges::stable_sort(given, {}, [](const auto& entry) { return entry.first.size(); });
  for (const auto& [name, rule] : given) {
    check_range("DetDDP: a rule to combine", static_cast<int>(rule), 0,
                static_cast<int>(Combine::Max));
    bool matched = false;
    const auto match = [&](const std::vector<NamedTensor>& all, const UniqueTensors& unique) {
      for (std::size_t position = 0; position < all.size(); ++position) {
        if (("." + all[position].name).ends_with("." + name)) {
          rules_[unique[unique.index_of[position]].name] = rule;
          matched = true;
        }
      }
    };
    match(module.buffers(), originals.buffers());
    match(module.parameters(), originals.parameters());
    if (!matched) {
      fail("DetDDP: combine names \"", name,
           "\", but the module has no such buffer or parameter; register it, or correct the name");
    }
  }
}

std::optional<Combine> CombineRules::of(const NamedTensor& tensor) const {
  const auto found = rules_.find(tensor.name);
  return found != rules_.end() ? std::optional(found->second) : std::nullopt;
}

std::string CombineRules::describe() const {
  constexpr std::array kNames = {"First", "Sum", "Mean", "Min", "Max"};
  std::string text;
  for (const auto& [name, rule] : rules_) {
    text += concat(text.empty() ? "" : ", ", name, ": ", kNames.at(static_cast<int>(rule)));
  }
  return text.empty() ? "none" : text;
}

}  // namespace detddp::detail
