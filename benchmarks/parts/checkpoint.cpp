// What saving costs in memory and in time, at 10 and at 100 million parameters.

#include <detddp/detddp.h>
#include <fcntl.h>
#include <fmt/format.h>
#include <torch/torch.h>

#include <fstream>
#include <iostream>

#include "cli/scratch_folder.h"
#include "parts/parts.h"
#include "support/file.h"
#include "timing.h"

namespace bench {
namespace {

// A line of /proc/self/status, in bytes.
double status_bytes(const std::string& name) {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word && word != name;) {
  }
  double kibibytes = 0;
  status >> kibibytes;
  return kibibytes * 1024;
}

// The most that is resident during `work`, beyond what was before it.
template <typename Work>
double extra_resident_bytes(const Work& work) {
  std::ofstream("/proc/self/clear_refs") << "5";
  const double before = status_bytes("VmRSS:");
  work();
  return status_bytes("VmHWM:") - before;
}

double seconds_to_write(const std::filesystem::path& path, std::uintmax_t size) {
  const std::vector<std::byte> block(std::size_t{4} << 20, std::byte{1});
  return seconds_of([&] {
    const detddp::detail::File file(path, O_WRONLY | O_CREAT | O_TRUNC);
    for (std::uintmax_t left = size; left > 0; left -= std::min(left, block.size())) {
      file.write(std::span(block).first(std::min(left, block.size())));
    }
    file.sync();
  });
}

// Half of the parameters are channels-last, which saving must copy.
double measure_saving(std::int64_t width) {
  // Without a cache of freed tensors, in which a copy could hide.
  const detddp::Job job(detddp::JobOptions(1, 2).cache_bytes(0));
  detddp::DetDDP ddp(job, [&] {
    torch::nn::Conv2d wide(torch::nn::Conv2dOptions(width / 4, width, 2));
    wide->weight.set_data(wide->weight.to(torch::MemoryFormat::ChannelsLast));
    return torch::nn::Sequential(wide, torch::nn::Flatten(), torch::nn::Linear(width, width));
  });
  torch::optim::Adam optimizer(ddp.parameters());
  for (int step = 0; step < 2; ++step) {
    optimizer.zero_grad();
    ddp.forward_backward(detddp::scatter(job, torch::randn({4, width / 4, 2, 2})),
                         [](auto& replica, auto& shard) { return replica->forward(shard).mean(); });
    ddp.step(optimizer);
  }
  const detddp::cli::ScratchFolder folder;
  const std::filesystem::path file = folder.path() / "run.safetensors";
  detddp::Checkpoint checkpoint(job);
  checkpoint.add(ddp).add(optimizer);
  const double resident = status_bytes("VmRSS:");
  const double extra = extra_resident_bytes([&] { checkpoint.save(file); });
  const std::uintmax_t size = std::filesystem::file_size(file);
  const auto [saving, writing] = side_by_side(
      5, [&] { return seconds_of([&] { checkpoint.save(file); }); },
      [&] { return seconds_to_write(folder.path() / "plain", size); });
  std::cout << fmt::format(
      "{:.0f} million parameters: saving {:.0f} MB adds {:.1f}% to the {:.0f} MB resident, and "
      "takes "
      "{:.2f} s, or {:.2f}x a plain write and sync\n",
      2e-6 * static_cast<double>(width * width), static_cast<double>(size) / 1e6,
      100 * extra / resident, resident / 1e6, saving, saving / writing);
  return saving;
}

}  // namespace

void checkpoints() {
  const double small = measure_saving(2236);
  const double large = measure_saving(7072);
  std::cout << fmt::format("Ten times the parameters take {:.1f}x the time\n", large / small);
}

}  // namespace bench
