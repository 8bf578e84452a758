#include <future>

#include "device/gpu_test.h"
#include "device/streams.h"
#include "distributed/nccl_transport.h"
#include "engine/reducer_set.h"
#include "reducer/memory_transport.h"
#include "support/serial_tree.h"

namespace detddp::test {
namespace {

using SimulatedNccl = GpuTest;
using Tensors = std::vector<at::Tensor>;
using namespace std::chrono_literals;

FileNccl& stand_in() { return Simulator::instance().nccl(); }

// A thread that stands for one process, with the GPUs in `own`.
Tensors sum_in_process(const std::vector<Tensors>& values, Mailboxes& mailboxes,
                       std::int64_t process, std::int64_t processes, Range own,
                       std::int64_t per_host) {
  std::vector<std::string> hosts(processes);
  std::ranges::generate(hosts,
                        [&, next = 0]() mutable { return std::to_string(next++ / per_host); });
  std::vector<c10::Device> devices;
  for (std::int64_t index = own.begin; index < own.end; ++index) {
    devices.push_back(gpu(static_cast<c10::DeviceIndex>(index)));
  }
  detail::DistContext dist(
      detail::ProcessGroup(std::make_unique<MemoryTransport>(mailboxes, process, processes)),
      detail::Topology::even(std::ssize(values.front()), processes), devices, 1min, hosts);
  std::vector<detail::TensorSpec> specs;
  std::ranges::transform(values, std::back_inserter(specs),
                         [](const Tensors& each) { return detail::TensorSpec::like(each.back()); });
  const std::vector<Range>& workers = dist.ranks_by_device();

  detail::Reducer reducer(dist, 2048);
  reducer.start(specs, workers);
  for (std::size_t worker = 0; worker < workers.size(); ++worker) {
    for (std::size_t tensor = 0; tensor < values.size(); ++tensor) {
      for (std::int64_t rank = workers[worker].begin; rank < workers[worker].end; ++rank) {
        if (const at::Tensor& value = values[tensor][rank]; value.defined()) {
          reducer.add(worker, tensor, rank,
                      value.to(devices[worker], value.scalar_type(), /*non_blocking=*/true));
        }
      }
    }
    reducer.mark_all_ready(worker);
  }
  detail::ReducerSet(dist, {&reducer}).all_reduce();
  Tensors sums(values.size());
  for (std::size_t tensor = 0; tensor < sums.size(); ++tensor) {
    sums[tensor] = reducer.take(tensor).cpu();
  }
  return sums;
}

void expect_the_trees_bits(std::int64_t replicas, std::int64_t gpus, std::int64_t processes,
                           std::int64_t per_host) {
  std::vector<Tensors> values;
  for (const auto& [size, type] :
       {std::pair(3, at::kFloat), {40, at::kBFloat16}, {700, at::kFloat}, {1, at::kDouble}}) {
    const at::Tensor all = torch::randn({replicas, size}) * torch::randn({replicas, size}).exp();
    // A missing value must not turn a sum of these into +0.
    all.narrow(1, 0, size / 3).fill_(-0.0);
    Tensors& each = values.emplace_back(all.to(type).unbind());
    std::fill_n(each.begin(), current_generator().integer(0, 2) * (replicas / 2), at::Tensor());
  }
  Mailboxes mailboxes;
  std::vector<std::future<Tensors>> results(processes);
  for (std::int64_t process = 0; process < processes; ++process) {
    results[process] =
        std::async(std::launch::async, sum_in_process, std::cref(values), std::ref(mailboxes),
                   process, processes, Range{0, gpus}.part(process, processes), per_host);
  }
  for (auto& result : results) {
    const Tensors sums = result.get();
    for (std::size_t tensor = 0; tensor < sums.size(); ++tensor) {
      EXPECT_TRUE(same_bits(sums[tensor], serial_tree(values[tensor])))
          << replicas << " replicas on " << gpus << " GPUs in " << processes << " processes";
    }
  }
}

TEST_F(SimulatedNccl, GivesTheTreesBitsOnOneToEightGpusInAnyNumberOfProcesses) {
  const RandomScope scope(StreamKey{});
  for (std::int64_t gpus = 1; gpus <= Simulator::kDevices; ++gpus) {
    for (std::int64_t processes = 1; processes <= gpus; ++processes) {
      expect_the_trees_bits(current_generator().integer(gpus, 3 * gpus) + processes - 1, gpus,
                            processes, processes);
    }
  }
}

TEST_F(SimulatedNccl, HostsSumTheirOwnProcessesFirstWhereThatKeepsTheTree) {
  const RandomScope scope(StreamKey{});
  // Replicas, processes, processes on each host, and the subgroups of each process.
  for (const auto& [replicas, processes, per_host, subgroups] : {std::array{8, 8, 4, 2},
                                                                 {16, 8, 2, 2},
                                                                 {12, 6, 2, 2},
                                                                 {7, 4, 2, 2},
                                                                 {15, 6, 3, 1},
                                                                 {6, 6, 3, 1},
                                                                 {8, 4, 1, 1},
                                                                 {8, 5, 2, 1}}) {
    std::vector<std::string> hosts(processes);
    std::ranges::generate(
        hosts, [size = per_host, next = 0]() mutable { return std::to_string(next++ / size); });
    EXPECT_EQ(detail::plan_subgroups(detail::Topology::even(replicas, processes), 1, hosts).size(),
              subgroups)
        << replicas;
    expect_the_trees_bits(replicas, processes, processes, per_host);
  }
}

TEST_F(SimulatedNccl, GpusOfOneProcessNeedNoCommunicator) {
  const Job job(on_gpus(3, {0, 1, 2}));
  EXPECT_TRUE(same_bits(sum(job, torch::ones({3, 5}, gpu()).unbind()), torch::full({5}, 3.F)));
  EXPECT_EQ(stand_in().open_communicators, 0);
}

TEST_F(SimulatedNccl, AnErrorOrAHangAbortsTheCommunicatorAndBecomesAnException) {
  if (!in_processes(2)) {
    return;
  }
  for (const bool hang : {false, true}) {
    const Job job(on_gpus(3, {0, 1, 2}).timeout(4s));
    DetDDP ddp(job, plain_net);
    const auto [data, target] = random_examples(9);
    const auto step = [&, batch = scatter(job, data, target)] {
      ddp.forward_backward(batch, kClassify);
    };
    stand_in().streams_hang = hang;
    stand_in().groups_until_error = hang ? INT64_MAX : 1;
    const char* cause = hang ? "did not answer in time" : "remote process exited";
    EXPECT_TRUE(refused(step, {"NCCL", cause}));
    EXPECT_EQ(stand_in().open_communicators, 0);
    stand_in().streams_hang = false;
    stand_in().groups_until_error = INT64_MAX;
    EXPECT_TRUE(refused(step, {cause}));
    EXPECT_FALSE(ddp.parameters().front().grad().defined());
  }
  stand_in().clear();
}

// The control for the tests above.
TEST_F(SimulatedNccl, TheStandInAndTheSimulatorCatchMistakes) {
  const at::Tensor first = torch::zeros({8}, gpu(0));
  const at::Tensor second = torch::zeros({8}, gpu(1));
  const auto bytes = [](const at::Tensor& tensor, std::size_t size) {
    return std::span(static_cast<std::byte*>(tensor.data_ptr()), size);
  };
  // Two threads stand for processes, each with the GPU of its number.
  const auto exchange = [&](const std::array<detail::Transfers, 2>& transfers, bool waits = true) {
    return [transfers, waits] {
      Mailboxes mailboxes;
      const auto run = [&](c10::DeviceIndex process) {
        detail::ProcessGroup processes(std::make_unique<MemoryTransport>(mailboxes, process, 2));
        const c10::Stream stream = detail::side_stream(gpu(process));
        detail::NcclTransport transport(stand_in(), processes, stream, 500ms);
        if (waits) {
          detail::order_after(stream, detail::current_stream(stream.device()));
        }
        transport.exchange(transfers.at(process));
      };
      auto other = std::async(std::launch::async, run, 1);
      run(0);
      other.get();
    };
  };
  const detail::Transfers send{{{1, bytes(first, 8)}}, {}};
  EXPECT_TRUE(refused(exchange({send, {}}, false), {"did not wait"}));
  EXPECT_TRUE(refused(exchange({send, {{}, {{0, bytes(second, 4)}}}}), {"met a receive of 4"}));
  EXPECT_TRUE(refused(exchange({send, {{}, {{0, bytes(first, 8)}}}}), {"not its device's"}));
  EXPECT_TRUE(refused(exchange({{{}, {{}, {{0, bytes(second, 8)}}}}}), {"in time"}));
  EXPECT_TRUE(refused<c10::Error>([&] { first.add(second); }, {"device"}));
  EXPECT_EQ(stand_in().clear(), 2);
}

}  // namespace
}  // namespace detddp::test
