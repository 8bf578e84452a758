#pragma once

// What an object's own `save` or `serialize` writes, as part of a checkpoint. Its tensors go into
// the file like any other, without a copy, and the rest is pickled.

#include <c10/util/FunctionRef.h>
#include <torch/serialize/archive.h>

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "checkpoint/archive.h"

namespace detddp::detail {

/// The top-level keys, in order.
std::vector<std::string> keys_of(torch::serialize::OutputArchive& written);

/// A key or string that is among `aliases` is stored as its alias.
void save_torch_archive(Archive& archive, const std::string& key,
                        torch::serialize::OutputArchive& written,
                        const std::map<std::string, std::string>& aliases = {});

std::shared_ptr<torch::serialize::InputArchive> load_torch_archive(Archive& archive,
                                                                   const std::string& key);

}  // namespace detddp::detail
