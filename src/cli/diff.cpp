#include <ATen/ATen.h>

#include <array>
#include <fstream>
#include <iostream>
#include <set>

#include "checkpoint/snapshot_file.h"
#include "cli/commands.h"
#include "cli/trace_diff.h"
#include "support/dense.h"
#include "support/error.h"

namespace detddp::cli {
namespace {

namespace fs = std::filesystem;
using detail::concat;
using detail::Json;

// A checkpoint starts with a small 64-bit length, whose upper bytes no text has.
bool is_checkpoint(const fs::path& path) {
  if (!fs::exists(path)) {
    detail::fail(path.string(), " does not exist; give two traces or two checkpoints");
  }
  if (!fs::is_regular_file(path)) {
    return false;
  }
  std::array<char, 8> start{};
  std::ifstream file(path, std::ios::binary);
  file.read(start.data(), start.size());
  return path.extension() == ".safetensors" || std::string_view(start.data(), 2) == "PK" ||
         (file && start[6] == 0 && start[7] == 0);
}

template <typename Map>
std::set<std::string> keys_of_both(const Map& first, const Map& second) {
  std::set<std::string> keys;
  for (const Map* map : {&first, &second}) {
    for (const auto& entry : *map) {
      keys.insert(entry.first);
    }
  }
  return keys;
}

std::string form_of(const at::Tensor& tensor) {
  return tensor.defined() ? concat(tensor.scalar_type(), " ", tensor.sizes()) : "missing";
}

Json compare_tensors(const std::string& name, const at::Tensor& a, const at::Tensor& b) {
  if (form_of(a) != form_of(b)) {
    return {{"name", name}, {"values", {form_of(a), form_of(b)}}};
  }
  const auto bytes = [](const at::Tensor& t) {
    return t.flatten().view(at::kByte).view({t.numel(), -1});
  };
  const at::Tensor differs = bytes(a).ne(bytes(b)).any(1);
  const at::ScalarType wide = a.is_complex() ? at::kComplexDouble : at::kDouble;
  const at::Tensor x = a.flatten().to(wide).masked_select(differs);
  const at::Tensor y = b.flatten().to(wide).masked_select(differs);
  return {{"name", name},
          {"elements", a.numel()},
          {"differing", x.numel()},
          {"max_abs", (x - y).abs().max().item<double>()},
          {"max_rel",
           ((x - y).abs() / at::maximum(x.abs(), y.abs()).clamp_min(1e-300)).max().item<double>()}};
}

Json diff_checkpoints(const fs::path& first, const fs::path& second) {
  std::array files{detail::read_snapshot(first), detail::read_snapshot(second)};
  Json report = {{"kind", "checkpoints"},
                 {"files", {first.string(), second.string()}},
                 {"tensors", Json::array()},
                 {"values", Json::array()}};
  bool same = true;
  for (const std::string& key : keys_of_both(files[0].values, files[1].values)) {
    const auto value = [&](std::size_t side) {
      return files.at(side).values.try_emplace(key, "missing").first->second;
    };
    if (value(0) != value(1)) {
      report["values"].push_back({{"name", key}, {"values", {value(0), value(1)}}});
      same &= key.starts_with("environment/");
    }
  }
  for (const std::string& key : keys_of_both(files[0].tensors, files[1].tensors)) {
    const at::Tensor& a = files[0].tensors[key];
    const at::Tensor& b = files[1].tensors[key];
    if (!a.defined() || !b.defined() || !detail::same_bits(a, b)) {
      report["tensors"].push_back(compare_tensors(key, a, b));
      same = false;
    }
  }
  report["same"] = same;
  return report;
}

void print_checkpoint_report(const Json& report) {
  if (report["same"]) {
    std::cout << "same: the checkpoints hold the same state\n";
  } else {
    std::cout << "differ: " << report["tensors"].size() << " tensors and "
              << report["values"].size() << " other values\n";
  }
  for (const char* list : {"values", "tensors"}) {
    for (const Json& item : report[list]) {
      std::cout << "  " << item["name"].get<std::string>() << ": ";
      if (item.contains("values")) {
        std::cout << item["values"][0].get<std::string>() << " in A, "
                  << item["values"][1].get<std::string>() << " in B\n";
      } else {
        std::cout << item["differing"] << " of " << item["elements"] << " elements, by up to "
                  << item["max_abs"].get<double>() << " (relative " << item["max_rel"].get<double>()
                  << ")\n";
      }
    }
  }
}

}  // namespace

bool diff(const fs::path& first, const fs::path& second, bool as_json) {
  const bool checkpoints = is_checkpoint(first);
  if (checkpoints != is_checkpoint(second)) {
    detail::fail((checkpoints ? second : first).string(), " is no checkpoint, but ",
                 (checkpoints ? first : second).string(),
                 " looks like one; give two traces or two checkpoints");
  }
  if (fs::equivalent(first, second)) {
    detail::fail("both paths name ", first.string(), "; give two different traces or checkpoints");
  }
  if (!checkpoints) {
    const TraceDiff result = diff_traces(first, second);
    std::cout << (as_json ? detail::to_line(result.json()) : result.text());
    return !result.divergence;
  }
  const Json report = diff_checkpoints(first, second);
  if (as_json) {
    std::cout << detail::to_line(report);
  } else {
    print_checkpoint_report(report);
  }
  return report["same"];
}

}  // namespace detddp::cli
