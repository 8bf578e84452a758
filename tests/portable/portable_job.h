#pragma once

#include "support/checks.h"
#include "support/models.h"

namespace detddp::test {

/// These tests are a program of their own, since level Portable must come before any tensor.
struct PortableJob : testing::Test {
  static JobOptions options() { return layout(3, 2).level(Level::Portable); }

  std::unique_ptr<Job> job = std::make_unique<Job>(options());
};

}  // namespace detddp::test
