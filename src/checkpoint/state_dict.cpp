#include <detddp/state_dict.h>

#include "checkpoint/archive.h"
#include "checkpoint/assign.h"

namespace detddp {

std::int64_t StateDict::serialize(const std::string& name, std::int64_t value) {
  return archive_->serialize(prefix_ + name, value);
}
std::uint64_t StateDict::serialize(const std::string& name, std::uint64_t value) {
  return archive_->serialize(prefix_ + name, value);
}
double StateDict::serialize(const std::string& name, double value) {
  return archive_->serialize(prefix_ + name, value);
}
std::size_t StateDict::serialize_length(const std::string& name, std::size_t length) {
  return archive_->serialize_length(prefix_ + name, length);
}

at::Tensor StateDict::serialize_numbers(const std::string& name, const at::Tensor& numbers) {
  at::Tensor stored = archive_->serialize(prefix_ + name, numbers);
  if (!stored.defined() || stored.is_sparse() || stored.dtype() != numbers.dtype()) {
    archive_->refuse("has a \"" + prefix_ + name +
                     "\" of another type; add it as the type it was saved as");
  }
  return stored;
}

StateDict& StateDict::on_commit(std::function<void()> change) {
  archive_->on_commit(std::move(change));
  return *this;
}

StateDict& StateDict::add(std::string& value, const std::string& name) {
  return on_commit(
      [&value, stored = archive_->serialize_bytes(prefix_ + name, value)] { value = stored; });
}

StateDict& StateDict::add(Generator& value, const std::string& name) {
  const std::vector<std::uint8_t> state = value.state();
  const std::string bytes = archive_->serialize_bytes(prefix_ + name, {state.begin(), state.end()});
  return on_commit([&value, stored = Generator::from_state(std::vector<std::uint8_t>(
                                bytes.begin(), bytes.end()))] { value = stored; });
}

StateDict& StateDict::add(at::Tensor& value, const std::string& name) {
  const at::Tensor stored = archive_->serialize_placed(prefix_ + name, value);
  const bool in_place = archive_->loading() && value.defined() && stored.defined() &&
                        detail::can_copy_into(value, stored) && archive_->claim(value, stored);
  return on_commit([&value, stored, in_place] {
    if (!value.defined() || !stored.defined()) {
      value = stored;
    } else if (in_place) {
      value.detach().copy_(stored);
    } else {
      value = value.is_cpu() ? stored : stored.to(value.device());
    }
  });
}

}  // namespace detddp
