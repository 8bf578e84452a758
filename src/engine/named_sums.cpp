#include "engine/named_sums.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>

#include <functional>
#include <utility>

#include "support/error.h"

namespace detddp::detail {
namespace {

// `right`, on the device of `left`.
at::Tensor operand(const char* kind, const std::string& name, const at::Tensor& left,
                   const at::Tensor& right) {
  if (left.sizes() != right.sizes() || left.scalar_type() != right.scalar_type()) {
    fail("the values of ", kind, " ", name, " cannot be summed: one is ", left.scalar_type(), " ",
         left.sizes(), " and another ", right.scalar_type(), " ", right.sizes(),
         "; give all one shape and dtype");
  }
  return right.device() == left.device() ? right : right.to(left.device());
}

}  // namespace

at::Tensor add_named(const char* kind, const std::string& name, const at::Tensor& left,
                     const at::Tensor& right) {
  // Two coalesced tensors have at most two values for a row, so coalescing cannot reorder a sum.
  const at::Tensor sum = left + operand(kind, name, left, right);
  return sum.is_sparse() ? sum.coalesce() : sum;
}

at::Tensor maximum_named(const char* kind, const std::string& name, const at::Tensor& left,
                         const at::Tensor& right) {
  return left.maximum(operand(kind, name, left, right));
}

void check_joinable(const char* kind, const std::string& name, const at::Tensor& left,
                    const at::Tensor& right) {
  if (left.sizes().slice(1) != right.sizes().slice(1) ||
      left.scalar_type() != right.scalar_type()) {
    fail("the rows of ", kind, " ", name, " cannot be joined: some are ", left.scalar_type(), " ",
         left.sizes().slice(1), " and others ", right.scalar_type(), " ", right.sizes().slice(1),
         "; pad all to one shape");
  }
}

at::Tensor join_named(const char* kind, const std::string& name, const at::Tensor& left,
                      const at::Tensor& right) {
  check_joinable(kind, name, left, right);
  return at::cat({left, right.to(left.device())});
}

PartialSums<at::Tensor>& NamedSums::sums_of(const std::string& name) {
  return sums_.try_emplace(name, first_rank_, replicas_).first->second;
}

void NamedSums::add(const std::string& name, std::int64_t rank, at::Tensor value) {
  sums_of(name).push(rank, std::move(value), std::bind_front(operation_, kind_, std::cref(name)));
}

void NamedSums::merge(NamedSums later) {
  for (auto& [name, sums] : later.sums_) {
    for (Partial<at::Tensor>& partial : sums.partials()) {
      add(name, partial.rank, std::move(partial.value));
    }
  }
}

void NamedSums::write(WireWriter& writer) {
  writer.integer(std::ssize(sums_));
  for (auto& [name, sums] : sums_) {
    writer.text(name).integer(std::ssize(sums.partials()));
    for (const Partial<at::Tensor>& partial : sums.partials()) {
      writer.integer(partial.rank).tensor(partial.value);
    }
  }
}

void NamedSums::read(WireReader& reader) {
  for (std::int64_t names = reader.integer(); names > 0; --names) {
    std::vector<Partial<at::Tensor>>& partials = sums_of(std::string(reader.text())).partials();
    for (std::int64_t count = reader.integer(); count > 0; --count) {
      partials.push_back({reader.integer(), reader.tensor()});
    }
  }
}

at::Tensor NamedSums::take(const std::string& name) {
  auto entry = sums_.extract(name);
  return entry ? tree_sum(std::span(entry.mapped().partials()),
                          std::bind_front(operation_, kind_, std::cref(name)))
               : at::Tensor();
}

std::map<std::string, at::Tensor> NamedSums::take_all() {
  std::map<std::string, at::Tensor> totals;
  while (!sums_.empty()) {
    const std::string name = sums_.begin()->first;
    totals.emplace(name, take(name));
  }
  return totals;
}

}  // namespace detddp::detail
