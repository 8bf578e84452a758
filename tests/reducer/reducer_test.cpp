#include "engine/reducer_set.h"

#include <future>
#include <set>

#include "distributed/collectives.h"
#include "reducer/memory_transport.h"
#include "support/checks.h"
#include "support/serial_tree.h"

namespace detddp::test {
namespace {

using Tensors = std::vector<at::Tensor>;

template <typename T>
T pick(std::initializer_list<T> choices) {
  return choices.begin()[current_generator().integer(0, std::ssize(choices))];
}

std::vector<Range> random_split(Range whole, std::int64_t most) {
  std::set<std::int64_t> ends{whole.end};
  for (std::int64_t cut = current_generator().integer(0, most); cut > 0; --cut) {
    ends.insert(current_generator().integer(whole.begin, whole.end) + 1);
  }
  std::vector<Range> ranges;
  ranges.reserve(ends.size());
  for (const std::int64_t end : ends) {
    ranges.push_back({ranges.empty() ? whole.begin : ranges.back().end, end});
  }
  return ranges;
}

// One tensor's values, by rank, of mixed magnitudes and strides and with some missing.
Tensors random_values(std::int64_t replicas) {
  const auto type = pick({torch::kFloat, torch::kFloat, torch::kDouble, torch::kHalf,
                          torch::kBFloat16, torch::kLong, torch::kComplexFloat});
  const auto rows = pick<std::int64_t>({0, 1, 3, 50, 700});
  const double missing = pick({0.0, 0.0, 0.5, 1.0});
  Tensors values(replicas);
  for (at::Tensor& value : values) {
    if (current_generator().uniform() >= missing) {
      value = (torch::randn({rows, 3}) * torch::rand({rows, 3}).mul(12).sub(6).exp()).to(type);
      value = pick({false, false, true}) ? value.t().contiguous().t() : value;
    }
  }
  return values;
}

struct Scenario {
  detail::Topology topology;
  std::vector<Tensors> values;
  std::int64_t bucket_bytes;
};

struct Result {
  Tensors sums;
  std::uint64_t bytes_sent;
};

Result run_process(const Scenario& scenario, Mailboxes& mailboxes, std::int64_t process,
                   const std::vector<Range>& workers) {
  detail::DistContext dist(detail::ProcessGroup(std::make_unique<MemoryTransport>(
                               mailboxes, process, scenario.topology.size())),
                           scenario.topology);
  const detail::ProcessGroup& group = dist.process_group();
  std::vector<detail::TensorSpec> specs;
  for (const Tensors& values : scenario.values) {
    const auto present = std::ranges::find_if(values, &at::Tensor::defined);
    specs.push_back(present != values.end() ? detail::TensorSpec::like(*present)
                                            : detail::TensorSpec(500, torch::kFloat));
  }
  detail::Reducer reducer(dist, scenario.bucket_bytes);
  reducer.start(specs, workers);

  const auto run_worker = [&](std::size_t worker) {
    for (std::size_t tensor = 0; tensor < specs.size(); ++tensor) {
      for (std::int64_t rank = workers[worker].begin; rank < workers[worker].end; ++rank) {
        // Some are the reducer's to overwrite, and some are not.
        if (const at::Tensor& value = scenario.values[tensor][rank]; value.defined()) {
          reducer.add(worker, tensor, rank, rank % 3 == 0 ? value : value.clone());
        }
      }
      reducer.mark_ready(worker, tensor);
    }
    reducer.sum_locally();
  };
  std::vector<std::future<void>> threads(workers.size());
  for (std::size_t worker = 0; worker < workers.size(); ++worker) {
    threads[worker] = std::async(std::launch::async, run_worker, worker);
  }
  detail::ReducerSet(dist, {&reducer}).all_reduce();
  std::ranges::for_each(threads, &std::future<void>::get);

  Result result{{}, group.alone() ? 0 : group.transport().bytes_sent()};
  for (std::size_t tensor = 0; tensor < specs.size(); ++tensor) {
    result.sums.push_back(reducer.take(tensor));
  }
  return result;
}

std::vector<Result> run_all(const Scenario& scenario) {
  Mailboxes mailboxes;
  std::vector<std::future<Result>> processes(scenario.topology.size());
  for (std::int64_t process = 0; process < std::ssize(processes); ++process) {
    processes[process] =
        std::async(std::launch::async, run_process, std::cref(scenario), std::ref(mailboxes),
                   process, random_split(scenario.topology.ranks(process), 4));
  }
  std::vector<Result> results;
  std::ranges::transform(processes, std::back_inserter(results), &std::future<Result>::get);
  for (const auto& queue : mailboxes.queues) {
    EXPECT_TRUE(queue.second.empty()) << "a send was never received";
  }
  return results;
}

TEST(Reducer, EqualsTheSerialTreeForAnySplitDtypeSizeAndBucket) {
  for (std::uint64_t trial = 0; trial < 330; ++trial) {
    SCOPED_TRACE(trial);
    const RandomScope scope(StreamKey{trial});
    const auto replicas = static_cast<std::int64_t>(1 + (trial % 33));
    Scenario scenario{detail::Topology(random_split({0, replicas}, 9)),
                      {},
                      pick<std::int64_t>({1024, 5000, 1 << 20, INT64_MAX})};
    Tensors expected;
    for (std::int64_t count = current_generator().integer(1, 7); count > 0; --count) {
      scenario.values.push_back(random_values(replicas));
      const at::Tensor sum = serial_tree(scenario.values.back());
      expected.push_back(sum.defined() ? sum.clone() : sum);
    }
    for (const Result& result : run_all(scenario)) {
      for (std::size_t tensor = 0; tensor < expected.size(); ++tensor) {
        ASSERT_TRUE(same_bits(result.sums[tensor], expected[tensor]));
        ASSERT_TRUE(same_bits(serial_tree(scenario.values[tensor]), expected[tensor]))
            << "an input changed";
      }
    }
  }
}

TEST(Reducer, KeepsItsPlanUntilTheTensorsChangeAndForgetsAnAbandonedStep) {
  detail::DistContext dist(detail::ProcessGroup(), detail::Topology::even(3, 1));
  detail::Reducer reducer(dist, 1024);
  const auto start_with = [&](std::int64_t size) {
    reducer.start({{size, torch::kFloat}}, dist.ranks_by_device());
    for (std::int64_t rank = 0; rank < 3; ++rank) {
      reducer.add(0, 0, rank, torch::ones({size}));
    }
    return reducer.plan().buckets.data();
  };
  const auto finish = [&] {
    reducer.mark_all_ready(0);
    detail::ReducerSet(dist, {&reducer}).all_reduce();
    return reducer.take(0);
  };
  const detail::Bucket* first_plan = start_with(700);
  EXPECT_EQ(start_with(700), first_plan);
  EXPECT_TRUE(same_bits(finish(), torch::full({700}, 3.F)));
  EXPECT_NE(start_with(5), first_plan);
  EXPECT_TRUE(same_bits(finish(), torch::full({5}, 3.F)));
}

TEST(Reducer, SendsWhatIsPredictedWhichIsARingsTrafficWhenAligned) {
  const RandomScope scope(StreamKey{});
  constexpr std::int64_t kCount = 12000;
  for (const std::int64_t replicas : {8, 12}) {
    const Scenario scenario{detail::Topology::even(replicas, 4),
                            {torch::randn({replicas, kCount}).unbind()},
                            INT64_MAX};
    const std::vector<Result> results = run_all(scenario);
    for (std::int64_t process = 0; process < 4; ++process) {
      const std::int64_t numbers = detail::elements_sent(scenario.topology, process, kCount);
      const std::size_t flags = 3 * scenario.topology.subtrees(process).size();
      EXPECT_EQ(results[process].bytes_sent, (4 * numbers) + flags);
      EXPECT_EQ(numbers, (replicas == 8 ? 2 : 3) * kCount * 3 / 4);
    }
  }
}

}  // namespace
}  // namespace detddp::test
