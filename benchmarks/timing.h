#pragma once

#include <algorithm>
#include <chrono>
#include <utility>
#include <vector>

namespace bench {

template <typename Work>
double seconds_of(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

inline double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

/// The medians of two timings. They alternate, so that whatever disturbs one disturbs the other.
template <typename First, typename Second>
std::pair<double, double> side_by_side(int rounds, const First& first, const Second& second) {
  std::vector<double> firsts;
  std::vector<double> seconds;
  for (int round = 0; round < rounds; ++round) {
    firsts.push_back(first());
    seconds.push_back(second());
  }
  return {median(firsts), median(seconds)};
}

/// The mean seconds of `count` calls.
template <typename Work>
double mean_seconds(int count, const Work& work) {
  return seconds_of([&] {
           for (int call = 0; call < count; ++call) {
             work();
           }
         }) /
         count;
}

}  // namespace bench
