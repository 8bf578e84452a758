#include "engine/named_sums.h"

#include <ATen/TensorOperators.h>

#include <functional>
#include <utility>

#include "support/error.h"

namespace detddp::detail {
namespace {

auto adder(const std::string& name) { return std::bind_front(add_named, std::cref(name)); }

}  // namespace

at::Tensor add_named(const std::string& name, const at::Tensor& left, const at::Tensor& right) {
  if (left.sizes() != right.sizes() || left.scalar_type() != right.scalar_type()) {
    fail("the values of ", name, " cannot be summed: one is ", left.scalar_type(), " ",
         left.sizes(), " and another ", right.scalar_type(), " ", right.sizes(),
         "; give all one shape and dtype");
  }
  // Two coalesced tensors have at most two values for a row, so coalescing cannot reorder a sum.
  const at::Tensor sum = left + (right.device() == left.device() ? right : right.to(left.device()));
  return sum.is_sparse() ? sum.coalesce() : sum;
}

void NamedSums::add(const std::string& name, std::int64_t rank, at::Tensor value) {
  auto& sums = sums_.try_emplace(name, first_rank_, replicas_).first->second;
  sums.push(rank, std::move(value), adder(name));
}

void NamedSums::absorb(NamedSums&& later) {
  for (auto& [name, sums] : std::move(later).sums_) {
    for (Partial<at::Tensor>& partial : sums.partials()) {
      add(name, partial.rank, std::move(partial.value));
    }
  }
}

void NamedSums::absorb(WireReader& later) {
  while (!later.done()) {
    const std::string name(later.text());
    const std::int64_t rank = later.integer();
    add(name, rank, later.tensor());
  }
}

void NamedSums::write(WireWriter& writer) {
  for (auto& [name, sums] : sums_) {
    for (const Partial<at::Tensor>& partial : sums.partials()) {
      writer.text(name).integer(partial.rank).tensor(partial.value);
    }
  }
}

std::map<std::string, at::Tensor> NamedSums::finish() && {
  std::map<std::string, at::Tensor> totals;
  for (auto& [name, sums] : sums_) {
    totals.emplace(name, tree_sum(std::span(sums.partials()), adder(name)));
  }
  return totals;
}

}  // namespace detddp::detail
