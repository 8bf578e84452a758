#include "checkpoint/torch_archive.h"

#include <torch/csrc/jit/serialization/pickle.h>

#include "support/error.h"

namespace detddp::detail {
namespace {

using torch::serialize::InputArchive;
using torch::serialize::OutputArchive;

// The archives' only public way out is a zip file, with a copy of every tensor. An explicit
// instantiation may name private members.
torch::jit::Module& module_in(OutputArchive& archive);
torch::jit::Module& module_in(InputArchive& archive);

template <auto kOutput, auto kInput>
struct ArchiveAccess {
  friend torch::jit::Module& module_in(OutputArchive& archive) { return archive.*kOutput; }
  friend torch::jit::Module& module_in(InputArchive& archive) { return archive.*kInput; }
};
template struct ArchiveAccess<&OutputArchive::module_, &InputArchive::module_>;

// A tuple of (key, is nested, value), sorted, since state() lists parameters by address.
c10::IValue to_tuple(const torch::jit::Module& module,
                     const std::map<std::string, std::string>& aliases) {
  const auto alias_of = [&](const std::string& text) {
    return aliases.contains(text) ? aliases.at(text) : text;
  };
  std::map<std::string, c10::IValue> sorted;
  for (const auto& [name, value] : module.named_attributes(/*recurse=*/false)) {
    sorted.emplace(alias_of(name), value);
  }
  std::vector<c10::IValue> items;
  items.reserve(sorted.size());
  for (const auto& [name, value] : sorted) {
    items.emplace_back(
        c10::ivalue::Tuple::create(name, value.isModule(),
                                   value.isModule()   ? to_tuple(value.toModule(), aliases)
                                   : value.isString() ? c10::IValue(alias_of(value.toStringRef()))
                                                      : value));
  }
  return c10::ivalue::Tuple::create(std::move(items));
}

void write_tuple(const c10::IValue& items, OutputArchive& archive) {
  for (const c10::IValue& item : items.toTupleRef().elements()) {
    const auto& fields = item.toTupleRef().elements();
    if (fields.at(1).toBool()) {
      OutputArchive nested(archive.compilation_unit());
      write_tuple(fields.at(2), nested);
      archive.write(fields.at(0).toStringRef(), nested);
    } else {
      archive.write(fields.at(0).toStringRef(), fields.at(2));
    }
  }
}

}  // namespace

std::vector<std::string> keys_of(OutputArchive& written) {
  std::vector<std::string> keys;
  for (const auto& attribute : module_in(written).named_attributes(/*recurse=*/false)) {
    keys.push_back(attribute.name);
  }
  return keys;
}

void save_torch_archive(Archive& archive, const std::string& key, OutputArchive& written,
                        const std::map<std::string, std::string>& aliases) {
  std::vector<at::Tensor> tensors;
  const std::vector<char> pickle =
      torch::jit::pickle(to_tuple(module_in(written), aliases), &tensors);
  archive.serialize_bytes(key, {pickle.begin(), pickle.end()});
  archive.serialize_length(key + "/size", tensors.size());
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    archive.serialize_shared(concat(key, "/", index), tensors[index]);
  }
}

std::shared_ptr<InputArchive> load_torch_archive(Archive& archive, const std::string& key) {
  const std::string pickle = archive.serialize_bytes(key, {});
  std::vector<at::Tensor> tensors(archive.serialize_length(key + "/size", 0));
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    tensors[index] = archive.serialize_shared(concat(key, "/", index), {});
  }
  // Without a resolver of types it builds plain data only, and runs no code.
  OutputArchive written;
  write_tuple(torch::jit::unpickle(pickle.data(), pickle.size(), nullptr, tensors), written);
  auto input = std::make_shared<InputArchive>();
  module_in(*input) = module_in(written);
  return input;
}

}  // namespace detddp::detail
