#include "engine/replica_group.h"

#include <algorithm>
#include <utility>

#include "support/error.h"
#include "support/wire.h"

namespace detddp::detail {

ReplicaGroup::ReplicaGroup(DistContext& dist, Range ranks, std::int64_t permits,
                           std::chrono::milliseconds timeout)
    : dist_(&dist), ranks_(ranks), timeout_(timeout), permits_(permits), arrivals_(ranks.size()) {}

void ReplicaGroup::enter() {
  std::unique_lock lock(mutex_);
  permit_free_.wait(lock, [&] { return permits_ > 0; });
  --permits_;
}

void ReplicaGroup::arrive(Arrival arrival, Combine combine) {
  ++permits_;
  permit_free_.notify_one();
  if (closed_) {
    return;
  }
  arrivals_[arrival.rank - ranks_.begin] = std::move(arrival);
  if (++arrived_ == ranks_.size()) {
    run_round(combine);
  }
}

Tensors ReplicaGroup::all_gather(std::int64_t rank, std::string name, at::Tensor value,
                                 Combine combine) {
  std::unique_lock lock(mutex_);
  const std::uint64_t round = rounds_;
  arrive({rank, State::Waiting, std::move(name), std::move(value)}, combine);
  if (!round_done_.wait_for(lock, timeout_, [&] { return closed_ || rounds_ != round; })) {
    time_out();
  }
  permit_free_.wait(lock, [&] { return closed_ || permits_ > 0; });
  --permits_;
  if (closed_) {
    fail("another replica failed, or did not reach this synchronised layer");
  }
  return result_;
}

bool ReplicaGroup::leave(std::int64_t rank, bool failed) {
  const std::scoped_lock lock(mutex_);
  const bool in_time = !closed_;
  arrive({rank, failed ? State::Failed : State::Done, "its end", {}}, nullptr);
  return in_time;
}

void ReplicaGroup::time_out() {
  const auto late =
      std::ranges::find(arrivals_, State::Running, &Arrival::state) - arrivals_.begin();
  const std::string reason = concat(
      "DetDDP: rank ", ranks_.begin + late,
      " did not reach a synchronised layer or gather in time; ",
      "a callback must hold no lock across one, and if it is only slow, raise DETDDP_TIMEOUT");
  dist_->close(reason);
  error_ = std::make_exception_ptr(ReplicaError(reason, ranks_.begin + late, nullptr));
  closed_ = true;
  round_done_.notify_all();
  permit_free_.notify_all();
}

void ReplicaGroup::join_without_replicas() {
  const std::scoped_lock lock(mutex_);
  while (!closed_) {
    run_round(nullptr);
  }
}

std::vector<ReplicaGroup::Arrival> ReplicaGroup::exchange_arrivals() {
  if (dist_->process_group().alone() || dist_->is_steady()) {
    return arrivals_;
  }
  WireWriter writer;
  for (const Arrival& arrival : arrivals_) {
    writer.integer(arrival.rank).integer(static_cast<std::int64_t>(arrival.state));
    writer.text(arrival.name).tensor(arrival.value);
  }
  std::vector<Arrival> all;
  for (const std::string& message :
       dist_->process_group().all_gather({"a synchronised layer"}, writer.bytes())) {
    for (WireReader reader(message); !reader.done();) {
      all.push_back({reader.integer(), static_cast<State>(reader.integer()),
                     std::string(reader.text()), reader.tensor()});
    }
  }
  return all;
}

std::vector<Partial<at::Tensor>> ReplicaGroup::gather_values(std::vector<Arrival> arrivals) {
  const at::Tensor own = arrivals_.front().value;
  const auto odd = std::ranges::find_if(arrivals, [&](const Arrival& arrival) {
    return own.is_cpu() || arrival.value.sizes() != own.sizes();
  });
  is_regular_ = is_regular_ && odd == arrivals.end();
  std::vector<Partial<at::Tensor>> values;
  if (!dist_->is_steady()) {
    for (Arrival& arrival : arrivals) {
      values.push_back({arrival.rank, std::move(arrival.value)});
    }
    return values;
  }
  if (!is_regular_) {
    throw ReplicaError(concat("DetDDP: unlike in earlier steps, rank ", odd->rank, " brought to ",
                              odd->name, " a value of its own shape, or one on the CPU"),
                       odd->rank, nullptr);
  }
  rounds_seen_.text(arrivals.front().name).integer(own.numel());
  Tensors local;
  std::ranges::transform(arrivals, std::back_inserter(local), &Arrival::value);
  for (at::Tensor& value : dist_->all_gather(local).unbind()) {
    values.push_back({std::ssize(values), std::move(value)});
  }
  return values;
}

void ReplicaGroup::run_round(Combine combine) {
  try {
    std::vector<Arrival> all = exchange_arrivals();
    const Arrival& first = all.front();
    const auto stray = std::ranges::find_if(
        all, [&](const Arrival& arrival) { return arrival.name != first.name; });
    const bool failed = std::ranges::find(all, State::Failed, &Arrival::state) != all.end();
    if (!failed && stray != all.end()) {
      throw ReplicaError(concat("DetDDP: rank ", stray->rank, " reached ", stray->name,
                                ", but rank ", first.rank, " reached ", first.name,
                                "; every replica must run the same synchronised layers and "
                                "gathers, in the same order"),
                         stray->rank, nullptr);
    }
    closed_ = failed || first.state == State::Done;
    if (!closed_ && combine) {
      std::vector<Partial<at::Tensor>> values = gather_values(std::move(all));
      result_ = combine(values);
    }
  } catch (...) {
    error_ = std::current_exception();
    closed_ = true;
  }
  std::ranges::fill(arrivals_, Arrival());
  arrived_ = 0;
  ++rounds_;
  round_done_.notify_all();
}

void ReplicaGroup::rethrow_error() const {
  if (error_) {
    std::rethrow_exception(error_);
  }
}

}  // namespace detddp::detail
