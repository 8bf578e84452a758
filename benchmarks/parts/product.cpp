// The fixed-order product beside LibTorch's own, on one thread.

#include <fmt/format.h>
#include <torch/torch.h>

#include <iostream>

#include "ops/portable/product.h"
#include "parts/parts.h"
#include "timing.h"

void bench::matrix_product() {
  at::set_num_threads(1);
  for (const auto& [rows, depth, columns] : {std::array{128, 1024, 1024},
                                             {1024, 128, 1024},
                                             {512, 128, 512},
                                             {64, 32, 64},
                                             {1, 1024, 1024},
                                             {1024, 1024, 1},
                                             {128, 1024, 10}}) {
    std::cout << fmt::format("{:4} x {:4} x {:4}, GFLOP/s of LibTorch/detddp:", rows, depth,
                             columns);
    for (const std::string_view form : {"AB", "ABt", "AtB"}) {
      const torch::Tensor left =
          form == "AtB" ? torch::randn({depth, rows}).t() : torch::randn({rows, depth});
      const torch::Tensor right =
          form == "ABt" ? torch::randn({columns, depth}).t() : torch::randn({depth, columns});
      const detddp::detail::Product product{{}, left, right};
      const auto [stock, ours] = side_by_side(
          21, [&] { return mean_seconds(4, [&] { left.mm(right); }); },
          [&] { return mean_seconds(4, [&] { product.compute(); }); });
      const double work = 2e-9 * rows * depth * columns;
      std::cout << fmt::format("  {} {:3.0f}/{:3.0f}", form, work / stock, work / ours);
    }
    std::cout << '\n';
  }
}
