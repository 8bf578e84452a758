#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/tensor.h>
#include <detddp/generator.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

namespace detddp {

namespace detail {
class Archive;

template <typename T>
inline constexpr bool kIsStateItem =
    std::is_arithmetic_v<T> || std::is_same_v<T, std::string> || std::is_same_v<T, at::Tensor>;
template <typename T>
inline constexpr bool kIsStateItem<std::vector<T>> = kIsStateItem<T> && !std::is_same_v<T, bool>;
}  // namespace detail

/// Names the values that an object needs to go on, for saving and loading alike. Loading assigns
/// them only once the whole checkpoint has been accepted, so pass members and not locals.
class StateDict {
 public:
  StateDict(detail::Archive& archive, std::string prefix)
      : archive_(&archive), prefix_(std::move(prefix)) {}

  template <typename Number>
    requires(std::is_arithmetic_v<Number> && !std::is_const_v<Number>)
  StateDict& add(Number& value, const std::string& name) {
    static_assert(sizeof(Number) <= sizeof(double), "StateDict::add: numbers may have 64 bits");
    using Integer = std::conditional_t<std::is_signed_v<Number>, std::int64_t, std::uint64_t>;
    using Wide = std::conditional_t<std::is_floating_point_v<Number>, double, Integer>;
    return on_commit([&value, stored = serialize(name, static_cast<Wide>(value))] {
      value = static_cast<Number>(stored);
    });
  }
  StateDict& add(std::string& value, const std::string& name);
  StateDict& add(Generator& value, const std::string& name);
  /// A tensor is restored in place if it has the saved dtype and shape, and replaced otherwise.
  StateDict& add(at::Tensor& value, const std::string& name);

  /// A vector of numbers, strings, tensors or vectors gets the saved length.
  template <typename Item>
    requires detail::kIsStateItem<std::vector<Item>>
  StateDict& add(std::vector<Item>& values, const std::string& name) {
    if constexpr (std::is_arithmetic_v<Item>) {
      using Wide = std::conditional_t<std::is_floating_point_v<Item>, double, std::int64_t>;
      const std::vector<Wide> wide(values.begin(), values.end());
      return on_commit(
          [&values, stored = serialize_numbers(name, at::tensor(at::ArrayRef<Wide>(wide)))] {
            const Wide* numbers = stored.template const_data_ptr<Wide>();
            values.assign(numbers, numbers + stored.numel());
          });
    } else {
      const auto items = std::make_shared<std::vector<Item>>(values);
      items->resize(serialize_length(name + "/size", values.size()));
      for (std::size_t index = 0; index < items->size(); ++index) {
        add((*items)[index], name + "/" + std::to_string(index));
      }
      return on_commit([&values, items] { values = std::move(*items); });
    }
  }

 private:
  std::int64_t serialize(const std::string& name, std::int64_t value);
  std::uint64_t serialize(const std::string& name, std::uint64_t value);
  double serialize(const std::string& name, double value);
  std::size_t serialize_length(const std::string& name, std::size_t length);
  at::Tensor serialize_numbers(const std::string& name, const at::Tensor& numbers);
  StateDict& on_commit(std::function<void()> change);

  detail::Archive* archive_;
  std::string prefix_;
};

/// Derive from it to put an object of your own in a `Checkpoint`. An optimizer, scheduler or module
/// that also derives from it has these values saved beside its others.
class Stateful {
 public:
  virtual ~Stateful() = default;
  virtual void state_dict(StateDict& state) = 0;

 protected:
  Stateful() = default;
  Stateful(const Stateful&) = default;
  Stateful& operator=(const Stateful&) = default;
};

}  // namespace detddp
