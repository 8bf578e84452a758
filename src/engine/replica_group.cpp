#include "engine/replica_group.h"

#include <algorithm>
#include <utility>

#include "support/error.h"
#include "support/wire.h"

namespace detddp::detail {

ReplicaGroup::ReplicaGroup(Runtime& job, Range ranks)
    : job_(&job), ranks_(ranks), free_turns_(job.workers().concurrency()), stops_(ranks.size()) {}

void ReplicaGroup::enter() {
  std::unique_lock lock(mutex_);
  turn_free_.wait(lock, [&] { return free_turns_ > 0; });
  --free_turns_;
}

void ReplicaGroup::arrive(Stop stop, Combine combine) {
  ++free_turns_;
  turn_free_.notify_one();
  if (over_) {
    return;
  }
  stops_[stop.rank - ranks_.begin] = std::move(stop);
  if (++stopped_ == ranks_.size()) {
    hold_round(combine);
  }
}

Tensors ReplicaGroup::meet(std::int64_t rank, std::string place, at::Tensor value,
                           Combine combine) {
  std::unique_lock lock(mutex_);
  const std::uint64_t round = rounds_;
  arrive({rank, State::Waiting, std::move(place), std::move(value)}, combine);
  if (!round_held_.wait_for(lock, job_->options().timeout(),
                            [&] { return over_ || rounds_ != round; })) {
    give_up();
  }
  turn_free_.wait(lock, [&] { return over_ || free_turns_ > 0; });
  --free_turns_;
  if (over_) {
    fail("another replica failed, or did not reach this synchronised layer");
  }
  return result_;
}

bool ReplicaGroup::leave(std::int64_t rank, bool failed) {
  const std::scoped_lock lock(mutex_);
  const bool in_time = !over_;
  arrive({rank, failed ? State::Failed : State::Done, "its end", {}}, nullptr);
  return in_time;
}

void ReplicaGroup::give_up() {
  const auto late = std::ranges::find(stops_, State::Running, &Stop::state) - stops_.begin();
  const std::string reason = concat(
      "DetDDP: rank ", ranks_.begin + late,
      " did not reach a synchronised layer or gather in time; ",
      "a callback must hold no lock across one, and if it is only slow, raise DETDDP_TIMEOUT");
  job_->dist().close(reason);
  error_ = std::make_exception_ptr(ReplicaError(reason, ranks_.begin + late, nullptr));
  over_ = true;
  round_held_.notify_all();
  turn_free_.notify_all();
}

void ReplicaGroup::stand_by() {
  const std::scoped_lock lock(mutex_);
  while (!over_) {
    hold_round(nullptr);
  }
}

std::vector<ReplicaGroup::Stop> ReplicaGroup::exchange_stops() {
  if (job_->process_group().alone()) {
    return stops_;
  }
  WireWriter writer;
  for (const Stop& stop : stops_) {
    writer.integer(stop.rank).integer(static_cast<std::int64_t>(stop.state));
    writer.text(stop.place).tensor(stop.value);
  }
  std::vector<Stop> all;
  for (const std::string& message :
       job_->process_group().all_gather({"a synchronised layer"}, writer.bytes())) {
    for (WireReader reader(message); !reader.done();) {
      all.push_back({reader.integer(), static_cast<State>(reader.integer()),
                     std::string(reader.text()), reader.tensor()});
    }
  }
  return all;
}

void ReplicaGroup::hold_round(Combine combine) {
  try {
    std::vector<Stop> all = exchange_stops();
    const Stop& first = all.front();
    const auto stray =
        std::ranges::find_if(all, [&](const Stop& stop) { return stop.place != first.place; });
    const bool failed = std::ranges::find(all, State::Failed, &Stop::state) != all.end();
    if (!failed && stray != all.end()) {
      throw ReplicaError(concat("DetDDP: rank ", stray->rank, " reached ", stray->place,
                                ", but rank ", first.rank, " reached ", first.place,
                                "; every replica must pass the same synchronised layers and "
                                "gathers, in the same order"),
                         stray->rank, nullptr);
    }
    over_ = failed || first.state == State::Done;
    if (!over_ && combine) {
      std::vector<Partial<at::Tensor>> values;
      values.reserve(all.size());
      for (Stop& stop : all) {
        values.push_back({stop.rank, std::move(stop.value)});
      }
      result_ = combine(values);
    }
  } catch (...) {
    error_ = std::current_exception();
    over_ = true;
  }
  std::ranges::fill(stops_, Stop());
  stopped_ = 0;
  ++rounds_;
  round_held_.notify_all();
}

void ReplicaGroup::rethrow_error() const {
  if (error_) {
    std::rethrow_exception(error_);
  }
}

}  // namespace detddp::detail
