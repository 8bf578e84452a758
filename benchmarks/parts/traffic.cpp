// The bytes that the all-reduce sends for 25 MB of float32, as multiples of a ring's.

#include <fmt/format.h>

#include <algorithm>
#include <iostream>

#include "distributed/collectives.h"
#include "parts/parts.h"

namespace {

namespace detail = detddp::detail;

constexpr std::int64_t kNumbers = 25'000'000 / 4;

double busiest_over_ring(std::int64_t replicas, std::int64_t processes) {
  const auto topology = detail::Topology::even(replicas, processes);
  std::int64_t most = 0;
  for (std::int64_t process = 0; process < processes; ++process) {
    most = std::max(most, detail::elements_sent(topology, process, kNumbers));
  }
  return static_cast<double>(most * processes) /
         static_cast<double>(2 * kNumbers * (processes - 1));
}

}  // namespace

void bench::traffic() {
  constexpr std::array kReplicasEach = {1, 2, 3, 6, 7, 8};
  std::cout << "Bytes that the busiest process sends, over a ring all-reduce's\nreplicas each:";
  for (const int each : kReplicasEach) {
    std::cout << fmt::format("{:6}", each);
  }
  for (const std::int64_t processes : {2, 3, 4, 8, 64, 1000, 1024}) {
    std::cout << fmt::format("\n{:4} processes", processes);
    for (const int each : kReplicasEach) {
      std::cout << fmt::format("{:6.2f}", busiest_over_ring(each * processes, processes));
    }
  }
  std::cout << '\n';
}
