#include <ATen/ops/empty.h>
#include <detddp/collectives.h>

#include <algorithm>
#include <optional>

#include "device/accelerator.h"
#include "engine/reducer_set.h"
#include "runtime/runtime.h"
#include "support/dense.h"
#include "support/error.h"
#include "support/wire.h"

namespace detddp {
namespace {

using detail::concat;
using detail::fail;
using detail::Runtime;
using detail::WireReader;
using detail::WireWriter;

struct Form {
  at::ScalarType type;
  std::vector<std::int64_t> sizes;

  bool operator==(const Form&) const = default;
};

// By rank. Nothing where the value is missing.
using Forms = std::vector<std::optional<Form>>;

std::string problem_with(at::TensorList values, Range ranks) {
  if (std::ssize(values) != ranks.size()) {
    return concat("passed ", values.size(), " tensors for its ", ranks.size(),
                  " replicas; pass one for each of job.local_ranks()");
  }
  for (const at::Tensor& value : values) {
    if (value.defined() &&
        ((!value.is_cpu() && !detail::is_gpu(value.device().type())) ||
         value.layout() != at::kStrided || value.is_quantized() || value.is_nested())) {
      return concat("passed a ", value.toString(), "; pass dense tensors");
    }
  }
  return {};
}

// Opens a collective: all processes learn every value's form, or all throw.
Forms announce(Runtime& job, const std::string& what, at::TensorList values) {
  job.check_caller(what);
  WireWriter writer;
  writer.text(problem_with(values, job.dist().ranks()));
  for (const at::Tensor& value : values) {
    const bool plain = value.defined() && !value.is_nested();
    writer.integer(plain ? value.dim() : -1);
    if (plain) {
      writer.integer(static_cast<std::int64_t>(value.scalar_type()));
      std::ranges::for_each(value.sizes(), [&](std::int64_t size) { writer.integer(size); });
    }
  }

  Forms forms;
  std::int64_t process = 0;
  for (const std::string& message :
       job.process_group().all_gather(job.fingerprint(what), writer.bytes())) {
    WireReader reader(message);
    if (const std::string_view problem = reader.text(); !problem.empty()) {
      fail(what, ": process ", process, " ", problem);
    }
    while (!reader.done()) {
      std::optional<Form>& form = forms.emplace_back();
      if (const std::int64_t dims = reader.integer(); dims >= 0) {
        form = {static_cast<at::ScalarType>(reader.integer()), std::vector<std::int64_t>(dims)};
        std::ranges::generate(form->sizes, [&] { return reader.integer(); });
      }
    }
    ++process;
  }
  return forms;
}

struct Total {
  at::Tensor sum;
  at::ScalarType type = at::kFloat;
  std::int64_t terms = 0;
};

Total total(Runtime& job, const std::string& what, at::TensorList values) {
  const Forms forms = announce(job, what, values);
  const Form* first = nullptr;
  std::int64_t terms = 0;
  for (std::size_t rank = 0; rank < forms.size(); ++rank) {
    if (const auto& form = forms[rank]) {
      first = first != nullptr ? first : &*form;
      ++terms;
      if (*form != *first) {
        fail(what, ": rank ", rank, " has ", form->type, " ", at::IntArrayRef(form->sizes),
             ", but a lower rank has ", first->type, " ", at::IntArrayRef(first->sizes),
             "; give all one shape and dtype");
      }
    }
  }
  if (first == nullptr) {
    return {};
  }

  const at::NoGradGuard no_grad;
  const std::vector<Range>& workers = job.dist().ranks_by_device();
  detail::Reducer reducer(job.dist(), job.options().bucket_bytes());
  reducer.start({{first->sizes, first->type}}, workers);
  for (std::size_t worker = 0; worker < workers.size(); ++worker) {
    for (std::int64_t rank = workers[worker].begin; rank < workers[worker].end; ++rank) {
      if (const at::Tensor& value = values[rank - job.dist().ranks().begin]; value.defined()) {
        reducer.add(worker, 0, rank, value.detach().to(job.dist().device_of(rank)));
      }
    }
    reducer.mark_all_ready(worker);
  }
  detail::ReducerSet(job.dist(), {&reducer}).all_reduce();
  return {reducer.take(0), first->type, terms};
}

at::Tensor copy_of(const at::Tensor& value, const Form& form) {
  at::Tensor copy = at::empty(form.sizes, at::dtype(form.type));
  return value.defined() ? copy.copy_(value.detach()) : copy;
}

}  // namespace

at::Tensor sum(const Job& job, at::TensorList values) {
  const Total result = total(*Runtime::of(job), "sum", values);
  const bool rounds = result.terms > 0 && !c10::isIntegralType(result.type, /*includeBool=*/true);
  return rounds ? result.sum.to(result.type) : result.sum;
}

at::Tensor mean(const Job& job, at::TensorList values) {
  const Total result = total(*Runtime::of(job), "mean", values);
  if (c10::isIntegralType(result.type, /*includeBool=*/true)) {
    fail("mean: the tensors are ", result.type, "; convert them to a floating-point dtype");
  }
  // A product, since devices differ in how they divide by a scalar.
  return result.terms > 0 ? result.sum.mul_(1 / static_cast<double>(result.terms)).to(result.type)
                          : result.sum;
}

std::vector<at::Tensor> all_gather(const Job& job, at::TensorList values) {
  Runtime& state = *Runtime::of(job);
  const Forms forms = announce(state, "all_gather", values);
  std::vector<at::Tensor> all(forms.size());
  detail::Transfers transfers;
  for (std::int64_t rank = 0; rank < std::ssize(forms); ++rank) {
    const auto& form = forms[rank];
    if (!form) {
      continue;
    }
    const bool own = state.dist().ranks().contains(rank);
    all[rank] = copy_of(own ? values[rank - state.dist().ranks().begin] : at::Tensor(), *form);
    const auto bytes = detail::elements<std::byte>(all[rank]);
    if (!own) {
      transfers.receives.push_back({state.dist().topology().owner_of(rank), bytes});
      continue;
    }
    for (std::int64_t peer = 0; peer < job.processes(); ++peer) {
      if (peer != job.process()) {
        transfers.sends.push_back({peer, bytes});
      }
    }
  }
  if (job.processes() > 1) {
    state.process_group().transport().exchange(std::move(transfers));
  }
  for (at::Tensor& value : all) {
    value = value.defined() ? value.to(job.device()) : value;
  }
  return all;
}

at::Tensor broadcast(const Job& job, const at::Tensor& value, std::int64_t rank) {
  Runtime& state = *Runtime::of(job);
  const bool own = state.dist().ranks().contains(rank);
  std::vector<at::Tensor> values(state.dist().ranks().size());
  if (own) {
    values[rank - state.dist().ranks().begin] = value;
  }
  const Forms forms = announce(state, concat("broadcast from rank ", rank), values);
  detail::check_range("broadcast: rank", rank, 0, job.replicas() - 1);
  const auto& form = forms[rank];
  if (!form) {
    return {};
  }
  at::Tensor result = copy_of(own ? value : at::Tensor(), *form);
  state.process_group().broadcast(detail::elements<std::byte>(result),
                                  state.dist().topology().owner_of(rank));
  return result.to(job.device());
}

void barrier(const Job& job) {
  Runtime& state = *Runtime::of(job);
  state.check_caller("barrier");
  state.dist().synchronize();
  state.process_group().agree(state.fingerprint("barrier"));
}

}  // namespace detddp
