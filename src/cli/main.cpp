#include <CLI/CLI.hpp>
#include <iostream>

#include "cli/commands.h"
#include "cli/launcher.h"
#include "distributed/descriptors.h"
#include "distributed/launch.h"
#include "support/error.h"

namespace {

constexpr int kSame = 0;
constexpr int kDiffers = 1;
constexpr int kError = 2;

int dispatch(int argc, char** argv) {
  namespace cli = detddp::cli;
  CLI::App app("Launches and checks deterministic training runs.", "detddp");
  app.footer("The exit status is 0 for \"same\", 1 for \"differs\", and 2 for an error.");
  app.require_subcommand(1);
  app.set_version_flag("--version", DETDDP_VERSION);

  cli::Command command;
  CLI::App* run = app.add_subcommand("run", "Run a program as several processes on this host");
  run->add_option("-n,--processes", command.processes, "How many")
      ->required()
      ->check(CLI::Range(std::int64_t{1}, detddp::detail::kMaxProcesses));

  std::optional<std::int64_t> steps;
  CLI::App* verify = app.add_subcommand(
      "verify", "Run a program under several layouts and across a kill, and compare the bits");
  verify->add_option("--steps", steps, "Stop each run after this many steps")
      ->check(CLI::Range(std::int64_t{1}, std::int64_t{1} << 62));
  using Kind = cli::Sandbox::Kind;
  const std::map<std::string, std::optional<Kind>> sandboxes = {{"auto", std::nullopt},
                                                                {"overlay", Kind::Overlay},
                                                                {"read-only", Kind::ReadOnly},
                                                                {"none", Kind::None}};
  std::string sandbox = "auto";
  verify->add_option("--sandbox", sandbox, "How the program is kept from changing your files")
      ->check(CLI::IsMember(sandboxes));
  for (CLI::App* launching : {run, verify}) {
    launching->add_option("command", command.arguments, "After --: the program and its arguments")
        ->required();
  }

  std::string first;
  std::string second;
  CLI::App* diff = app.add_subcommand("diff", "Say where two traces or two checkpoints differ");
  diff->add_option("A", first, "A trace, its folder, or a checkpoint")->required();
  diff->add_option("B", second, "Another of the same kind")->required();

  CLI::App* show =
      app.add_subcommand("show", "Print a checkpoint's step, recipe, environment and tensors");
  show->add_option("FILE", first, "A checkpoint, a folder of them, or any safetensors file")
      ->required();

  bool as_json = false;
  CLI::App* env =
      app.add_subcommand("env", "Print what the bits depend on here, and warn of risky settings");
  for (CLI::App* reporting : {diff, show, env}) {
    reporting->add_flag("--json", as_json, "Print one JSON object");
  }

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? kSame : kError;
  }
  if (*diff) {
    return cli::diff(first, second, as_json) ? kSame : kDiffers;
  }
  if (*verify) {
    return cli::verify(command.arguments, steps, sandboxes.at(sandbox)) ? kSame : kDiffers;
  }
  if (*show) {
    cli::show(first, as_json);
  } else if (*env) {
    cli::print_environment(as_json);
  } else {
    cli::run_job(command);
  }
  return kSame;
}

}  // namespace

int main(int argc, char** argv) try {
  detddp::detail::fill_standard_streams();
  return dispatch(argc, argv);
} catch (const detddp::cli::Interrupted& interrupted) {
  return 128 + interrupted.signal;
} catch (...) {
  std::cerr << "detddp: " + detddp::detail::describe(std::current_exception()) + "\n";
  return kError;
}
