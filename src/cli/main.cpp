#include <CLI/CLI.hpp>
#include <iostream>

#include "cli/process_group.h"
#include "support/error.h"
#include "transport/launch.h"

namespace {

constexpr int kError = 2;

int dispatch(int argc, char** argv) {
  namespace cli = detddp::cli;
  CLI::App app("Launches and checks deterministic training runs.", "detddp");
  app.require_subcommand(1);
  app.set_version_flag("--version", DETDDP_VERSION);

  cli::Command command;
  CLI::App* run = app.add_subcommand("run", "Run a program as several processes on this host");
  run->add_option("-n,--processes", command.processes, "How many")
      ->required()
      ->check(CLI::Range(std::int64_t{1}, detddp::detail::kMaxProcesses));
  run->add_option("command", command.arguments, "After --: the program and its arguments")
      ->required();

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kError;
  }
  cli::run_job(command);
  return 0;
}

}  // namespace

int main(int argc, char** argv) try { return dispatch(argc, argv); } catch (...) {
  std::cerr << "detddp: " + detddp::detail::describe(std::current_exception()) + "\n";
  return kError;
}
