#pragma once

#include <detddp/generator.h>

#include <optional>

namespace detddp {

/// While it lives, LibTorch's random calls on this thread draw from one `Generator`, without a
/// lock. Calls that pass their own `at::Generator` keep it.
///
/// Scopes nest. A scope ends on the thread that opened it, and other threads do not inherit it.
class RandomScope {
 public:
  /// Draws from `generator`, which must outlive the scope.
  explicit RandomScope(Generator& generator);
  /// Draws from a generator that the scope owns.
  explicit RandomScope(Generator&& generator);
  explicit RandomScope(const StreamKey& key) : RandomScope(Generator(key)) {}
  ~RandomScope();

  RandomScope(const RandomScope&) = delete;
  RandomScope& operator=(const RandomScope&) = delete;

  Generator& generator() const { return *generator_; }

 private:
  void open();

  std::optional<Generator> owned_;
  Generator* generator_;
  RandomScope* outer_ = nullptr;
};

/// The generator of this thread's innermost scope. Throws `Error` if there is none.
Generator& current_generator();

}  // namespace detddp
