#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <utility>

namespace detddp::detail {

/// A value that is computed when it is first asked for, as reading it would make the host wait for
/// a GPU. Copies share the work. Thread-safe.
template <typename T>
class Lazy {
 public:
  Lazy(T value = {}) : value_(std::move(value)) {}

  static Lazy from(std::function<T()> compute) {
    Lazy lazy;
    lazy.shared_ = std::make_shared<Shared>();
    lazy.shared_->compute = std::move(compute);
    return lazy;
  }

  /// Whether it was given its value at the start.
  bool is_immediate() const { return shared_ == nullptr; }

  const T& get() const {
    if (is_immediate()) {
      return value_;
    }
    const std::scoped_lock lock(shared_->mutex);
    if (shared_->compute) {
      shared_->value = shared_->compute();
      shared_->compute = nullptr;
    }
    return shared_->value;
  }

  Lazy& operator+=(const Lazy& other) {
    if (is_immediate() && other.is_immediate()) {
      value_ += other.value_;
    } else {
      *this = from([left = *this, other] {
        T sum = left.get();
        sum += other.get();
        return sum;
      });
    }
    return *this;
  }

 private:
  struct Shared {
    std::mutex mutex;
    std::function<T()> compute;
    T value{};
  };

  T value_;
  std::shared_ptr<Shared> shared_;
};

}  // namespace detddp::detail
