#pragma once

#include <detddp/combine.h>

#include <map>
#include <optional>
#include <string>

#include "engine/parameter_set.h"

namespace detddp::detail {

/// The rules that the user gave for a module's buffers and parameters.
class CombineRules {
 public:
  /// A longer name beats a shorter one. Throws `Error` if one matches no tensor.
  CombineRules(const ModuleAdapter& module, const ParameterSet& originals,
               const std::map<std::string, Combine>& by_name);

  /// `tensor` is one of the set's.
  std::optional<Combine> of(const NamedTensor& tensor) const;
  std::string describe() const;

 private:
  /// By the name that a tensor has in the set.
  std::map<std::string, Combine> rules_;
};

}  // namespace detddp::detail
