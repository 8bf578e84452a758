#pragma once

#include <torch/nn/modules/container/sequential.h>

#include <cstdint>
#include <string>

namespace examples {

/// The classifier that `--model` names, for one-channel images.
torch::nn::Sequential make_model(const std::string& name, std::int64_t height, std::int64_t width,
                                 std::int64_t classes);

}  // namespace examples
