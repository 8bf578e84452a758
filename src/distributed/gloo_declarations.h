#pragma once

// LibTorch's packages contain Gloo's code but not its headers, which ProcessGroupGloo.hpp includes.
// A second Gloo cannot be linked instead, since LibTorch exports its symbols. These stand-ins let
// that header compile, and the build fails if a LibTorch makes them matter:
//
// - Each is far larger than any real class, and gloo_backend.cpp asserts the size of those that it
//   allocates. So none of these can have a stand-in in its layout.
// - Code that would construct a stand-in, or call one, does not compile.

#include <array>
#include <chrono>
#include <cstddef>
#include <string>
#include <vector>

#define DETDDP_STAND_IN [[gnu::error("this LibTorch needs Gloo's real headers")]]

namespace gloo {

struct StandIn {
  static constexpr std::size_t kBytes = std::size_t{1} << 20;

  DETDDP_STAND_IN StandIn();
  DETDDP_STAND_IN ~StandIn();

  std::array<std::byte, kBytes> unknown_layout;
};

class Context : StandIn {
 public:
  DETDDP_STAND_IN void setTimeout(std::chrono::milliseconds timeout);
};

namespace transport {
class Device;
class UnboundBuffer : StandIn {};
}  // namespace transport

namespace rendezvous {
class Store : StandIn {
 public:
  virtual ~Store();
  virtual void set(const std::string& key, const std::vector<char>& value) = 0;
  virtual std::vector<char> get(const std::string& key) = 0;
  virtual void wait(const std::vector<std::string>& keys) = 0;
  virtual void wait(const std::vector<std::string>& keys,
                    const std::chrono::milliseconds& timeout) = 0;
};
}  // namespace rendezvous

}  // namespace gloo

#undef DETDDP_STAND_IN
