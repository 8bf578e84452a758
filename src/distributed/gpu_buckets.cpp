#include "distributed/gpu_buckets.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <utility>

#include "device/foreach.h"
#include "device/sum.h"
#include "support/dense.h"

namespace detddp::detail {
namespace {

at::ScalarType dtype_of(SumType type) {
  if (type == SumType::Int64) {
    return at::kLong;
  }
  return type == SumType::Float32 ? at::kFloat : at::kDouble;
}

std::byte* start_of(const at::Tensor& flat) { return static_cast<std::byte*>(flat.data_ptr()); }

at::Tensor pack_subtree(const BucketViews& bucket, std::size_t subtree, std::int64_t count,
                        c10::Device device) {
  at::Tensor flat = at::empty({count}, at::device(device).dtype(dtype_of(bucket.type)));
  std::vector<CopyTask> tasks;
  std::byte* next = start_of(flat);
  for (const BucketView& view : bucket.views) {
    if (const std::byte* values = view.subtrees[subtree]) {
      tasks.push_back({values, next, static_cast<std::uint64_t>(view.count * flat.element_size())});
    }
    next += padded(view.count) * flat.element_size();
  }
  if (tasks.size() < bucket.views.size()) {
    flat.fill_(-0.0);
  }
  run_tasks(device, tasks);
  return flat;
}

at::Tensor piece_of(const at::Tensor& flat, const Subgroup& group, std::int64_t member) {
  const Range elements = Range{0, flat.numel()}.part(member, group.topology.size());
  return flat.narrow(0, elements.begin, elements.size());
}

// Adds its transfers to `scatter`. Returns every subtree's values of this process's piece.
std::vector<Partial<at::Tensor>> plan_scatter(const GpuBucket& bucket, const Subgroup& group,
                                              Transfers& scatter) {
  const at::Tensor own = piece_of(bucket.subtrees.front(), group, group.own);
  const at::Tensor received = at::empty(
      {group.topology.subtree_count() - std::ssize(bucket.subtrees), own.numel()}, own.options());
  std::vector<Partial<at::Tensor>> pieces;
  for (std::int64_t member = 0, row = 0; member < group.topology.size(); ++member) {
    const std::vector<Range>& subtrees = group.topology.subtrees(member);
    for (std::size_t index = 0; index < subtrees.size(); ++index) {
      pieces.push_back({subtrees[index].begin, member == group.own
                                                   ? piece_of(bucket.subtrees[index], group, member)
                                                   : received[row++]});
      if (member != group.own) {
        scatter.receives.push_back(
            {group.processes[member], elements<std::byte>(pieces.back().value)});
      }
    }
    for (std::size_t index = 0; member != group.own && index < bucket.subtrees.size(); ++index) {
      scatter.sends.push_back(
          {group.processes[member],
           elements<std::byte>(piece_of(bucket.subtrees[index], group, member))});
    }
  }
  return pieces;
}

}  // namespace

std::vector<Subgroup> plan_subgroups(const Topology& topology, std::int64_t process,
                                     std::span<const std::string> hosts) {
  const std::int64_t per_host = hosts.empty() ? 1 : std::ranges::count(hosts, hosts.front());
  std::vector<Range> ranks_by_host;
  bool nests = per_host > 1 && per_host < topology.size() && topology.size() % per_host == 0;
  for (std::int64_t first = 0; nests && first < topology.size(); first += per_host) {
    ranks_by_host.push_back(
        {topology.ranks(first).begin, topology.ranks(first + per_host - 1).end});
    nests = std::ranges::count(hosts.subspan(first, per_host), hosts[first]) == per_host &&
            whole_subtrees(ranks_by_host.back(), topology.replicas()).size() == 1;
  }
  const auto members = [](std::int64_t first, std::int64_t count, std::int64_t stride) {
    std::vector<std::int64_t> processes(count);
    std::ranges::generate(processes, [&] { return std::exchange(first, first + stride); });
    return processes;
  };
  if (!nests) {
    return {{members(0, topology.size(), 1), process, topology}};
  }

  const std::int64_t host = process / per_host;
  const std::int64_t place = process % per_host;
  const std::vector<std::int64_t> neighbours = members(host * per_host, per_host, 1);
  // A subtree keeps its shape when it is moved to rank 0.
  std::vector<Range> ranks_in_host;
  std::ranges::transform(neighbours, std::back_inserter(ranks_in_host), [&](std::int64_t other) {
    return Range{topology.ranks(other).begin - ranks_by_host[host].begin,
                 topology.ranks(other).end - ranks_by_host[host].begin};
  });
  return {{neighbours, place, Topology(ranks_in_host)},
          {members(place, std::ssize(ranks_by_host), per_host), host, Topology(ranks_by_host)}};
}

GpuBucket GpuBucket::pack(const BucketViews& bucket, std::span<const LocalSubtree> local,
                          std::span<const Range> own, std::int64_t processes) {
  std::int64_t count = 0;
  for (const BucketView& view : bucket.views) {
    count += padded(view.count);
  }
  // So that each process's piece is aligned too.
  count = padded(count, processes * kViewAlignment);

  const auto add = [&](at::Tensor left, const at::Tensor& right) {
    const at::Tensor moved = right.to(left.device());
    sum_on(left.device(), bucket.type,
           std::array<Operand, 2>{{{0, start_of(left)}, {1, start_of(moved)}}}, count,
           start_of(left));
    return left;
  };
  GpuBucket packed{bucket.type};
  std::size_t next = 0;
  for (const Range& subtree : own) {
    std::vector<Partial<at::Tensor>> parts;
    for (; next < local.size() && subtree.contains(local[next].ranks.begin); ++next) {
      parts.push_back(
          {local[next].ranks.begin, pack_subtree(bucket, next, count, local[next].device)});
    }
    packed.subtrees.push_back(tree_sum(std::span(parts), add).to(local.front().device));
  }
  return packed;
}

void GpuBucket::unpack(const BucketViews& bucket) const {
  std::vector<CopyTask> tasks;
  const std::byte* next = start_of(subtrees.front());
  for (const BucketView& view : bucket.views) {
    tasks.push_back({next, view.total, static_cast<std::uint64_t>(view.count * size_of(type))});
    next += padded(view.count) * size_of(type);
  }
  run_tasks(subtrees.front().device(), tasks);
}

void all_reduce(std::span<const GpuBucket> buckets, std::span<const Subgroup> subgroups,
                Transport& transport, Transfers extra) {
  const Subgroup& group = subgroups.front();
  Transfers scatter;
  std::vector<std::vector<Partial<at::Tensor>>> pieces;
  std::ranges::transform(buckets, std::back_inserter(pieces), [&](const GpuBucket& bucket) {
    return plan_scatter(bucket, group, scatter);
  });
  transport.exchange(std::move(scatter));

  Transfers gather = std::move(extra);
  std::vector<GpuBucket> own_pieces;
  for (std::size_t index = 0; index < buckets.size(); ++index) {
    const at::Tensor& total = buckets[index].subtrees.front();
    const at::Tensor own = piece_of(total, group, group.own);
    std::vector<Operand> operands;
    for (const auto& [rank, values] : pieces[index]) {
      operands.push_back({rank, start_of(values)});
    }
    sum_on(own.device(), buckets[index].type, operands, own.numel(), start_of(own));
    own_pieces.push_back({buckets[index].type, {own}});
    for (std::int64_t member = 0; member < group.topology.size(); ++member) {
      if (member != group.own) {
        gather.sends.push_back({group.processes[member], elements<std::byte>(own)});
        gather.receives.push_back(
            {group.processes[member], elements<std::byte>(piece_of(total, group, member))});
      }
    }
  }
  if (subgroups.size() > 1) {
    all_reduce(own_pieces, subgroups.subspan(1), transport);
  }
  transport.exchange(std::move(gather));
}

}  // namespace detddp::detail
