#include <detddp/weights.h>

#include <algorithm>
#include <optional>
#include <ranges>

#include "checkpoint/assign.h"
#include "checkpoint/file_layout.h"
#include "checkpoint/job_file.h"
#include "checkpoint/weight_files.h"
#include "support/dense.h"
#include "support/error.h"

namespace detddp::detail {
namespace {

// What is left of `name` inside the submodule `scope`. Empty if it is that name itself.
std::optional<std::string> inside(const std::string& name, std::string_view scope) {
  scope.remove_suffix(scope.ends_with('.') ? 1 : 0);
  if (scope.empty() || name == scope) {
    return name.substr(scope.size());
  }
  return name.starts_with(scope) && name[scope.size()] == '.'
             ? std::optional(name.substr(scope.size() + 1))
             : std::nullopt;
}

std::string renamed(std::string name, const LoadOptions& options) {
  // Of keys that all start a name, the longest sorts last.
  for (const auto& [from, to] : std::views::reverse(options.name_map())) {
    if (const auto rest = inside(name, from)) {
      name = to + (to.empty() || to.ends_with('.') || rest->empty() ? "" : ".") + *rest;
      break;
    }
  }
  return options.rename() ? options.rename()(name) : name;
}

bool is_skipped(const std::string& name, const LoadOptions& options) {
  return std::ranges::any_of(
      options.skip(), [&](const std::string& scope) { return inside(name, scope).has_value(); });
}

std::string first_few(const std::vector<std::string>& names) {
  constexpr std::size_t kFew = 4;
  std::string text;
  for (const std::string& name : names | std::views::take(kFew)) {
    text += concat(text.empty() ? "\"" : ", \"", name, '"');
  }
  return names.size() > kFew ? concat(text, " and ", names.size() - kFew, " more") : text;
}

/// Matches files to a module by their headers, so that nothing changes until all is known to fit.
class WeightLoader {
 public:
  WeightLoader(const std::filesystem::path& path, const LoadOptions& options)
      : path_(path.string()), files_(place_to_read(path)), options_(&options) {
    for (const auto& [stored, source] : files_.tensors()) {
      const auto own = inside(stored, options.name());
      if (!own) {
        continue;
      }
      const std::string name = renamed(*own, options);
      if (const auto [other, is_new] = offered_.emplace(name, stored); !is_new) {
        refuse(concat("has \"", other->second, "\" and \"", stored,
                      "\", which would both become \"", name, "\"; change the name map"));
      }
    }
  }

  LoadResult load(const torch::nn::Module& module) {
    const auto parameters = module.named_parameters();
    const auto buffers = module.named_buffers();
    for (const auto* tensors : {&parameters, &buffers}) {
      for (const auto& named : *tensors) {
        match(named.key(), named.value(), tensors == &buffers);
      }
    }
    check_names(module);
    LoadResult result;
    for (const auto* tensors : {&parameters, &buffers}) {
      for (const auto& named : *tensors) {
        if (!matched_.contains(named->unsafeGetTensorImpl()) &&
            !is_skipped(named.key(), *options_)) {
          result.missing.push_back(named.key());
        }
      }
    }
    for (const auto& [name, stored] : offered_) {
      // A checkpoint's other state has a slash in its names.
      if (!is_skipped(name, *options_) &&
          (!files_.is_checkpoint() || stored.find('/') == std::string::npos)) {
        result.unused.push_back(stored);
      }
    }
    check_strictly(result);

    const at::NoGradGuard no_grad;
    for (const auto& [tensor, source] : copies_) {
      assign_in_place(tensor, source.read().to(tensor.scalar_type()));
    }
    return result;
  }

 private:
  [[noreturn]] void refuse(const std::string& why) const { fail(path_, " ", why); }

  void match(const std::string& name, const at::Tensor& tensor, bool is_buffer) {
    if (is_skipped(name, *options_)) {
      return;
    }
    const auto stored = offered_.extract(name);
    if (!stored) {
      return;
    }
    const WeightFiles::Source source = files_.tensors().at(stored.mapped());
    const SafetensorsFile::Entry& entry = *source.entry;
    const bool may_have_grown =
        is_buffer &&
        (tensor.numel() == 0 || source.file->metadata().contains(kResizedPrefix + entry.name));
    if ((tensor.sizes() != entry.shape && !may_have_grown) || tensor.layout() != at::kStrided ||
        !c10::canCast(entry.type, tensor.scalar_type()) ||
        (!is_buffer && tensor.is_floating_point() && !c10::isFloatingType(entry.type))) {
      refuse(concat(
          "has \"", stored.mapped(), "\" as ", entry.type, " ", at::IntArrayRef(entry.shape),
          ", but the model's is ", tensor.scalar_type(), " ", tensor.sizes(),
          "; load it into the model that it was saved from, or name it in LoadOptions::skip"));
    }
    const auto [matched, is_first] = matched_.try_emplace(tensor.unsafeGetTensorImpl(), source);
    if (is_first) {
      copies_.emplace_back(tensor, source);
    } else if (const WeightFiles::Source first = matched->second;
               first.entry != &entry && !same_bits(first.read(), source.read())) {
      refuse(concat("has different values for \"", first.entry->name, "\" and \"", entry.name,
                    "\", which the model ties; untie them, or name one in LoadOptions::skip"));
    }
  }

  // A misspelt one would otherwise do nothing, without a word.
  void check_names(const torch::nn::Module& module) const {
    std::vector<std::string> names = module.named_parameters().keys();
    std::ranges::copy(module.named_buffers().keys(), std::back_inserter(names));
    std::ranges::copy(offered_ | std::views::keys, std::back_inserter(names));
    for (const std::string& scope : options_->skip()) {
      if (std::ranges::none_of(
              names, [&](const std::string& name) { return inside(name, scope).has_value(); })) {
        refuse(concat("and the model have no \"", scope,
                      "\" to skip; give a name of the model's, such as ", first_few(names)));
      }
    }
    if (!options_->name().empty() && offered_.empty() && matched_.empty() && !names.empty()) {
      const auto stored = files_.tensors() | std::views::keys;
      refuse(concat("has no tensor behind \"", options_->name(), ".\"; give the name that starts ",
                    first_few({stored.begin(), stored.end()})));
    }
  }

  void check_strictly(const LoadResult& result) const {
    const bool lacks = !result.missing.empty();
    const bool has_more = !result.unused.empty() && (lacks || !files_.is_checkpoint());
    if (options_->strict() && (lacks || has_more)) {
      refuse(concat(lacks ? "has no tensor " + first_few(result.missing) : "",
                    lacks && has_more ? ", and " : "",
                    has_more ? "has " + first_few(result.unused) + ", which the model lacks" : "",
                    "; give LoadOptions a name or a name_map, or strict(false)"));
    }
  }

  std::string path_;
  WeightFiles files_;
  const LoadOptions* options_;
  /// The files' names that are yet to be matched, by the module's.
  std::map<std::string, std::string> offered_;
  std::map<const void*, WeightFiles::Source> matched_;
  std::vector<std::pair<at::Tensor, WeightFiles::Source>> copies_;
};

}  // namespace

LoadResult load_weights(torch::nn::Module& module, const std::filesystem::path& path,
                        const LoadOptions& options) try {
  return WeightLoader(path, options).load(module);
} catch (const std::filesystem::filesystem_error& error) {
  fail("cannot read ", path.string(), ": ", error.code().message(),
       "; check the path and its permissions");
}

}  // namespace detddp::detail
