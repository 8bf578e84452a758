#include "support/programs.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <sstream>
#include <thread>

#include "support/variables.h"

namespace detddp::test {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::minutes kPatience{8};
constexpr std::chrono::milliseconds kPoll{2};

}  // namespace

std::string Outcome::last_line() const {
  const std::string text = out.substr(0, out.find_last_not_of('\n') + 1);
  return text.substr(text.rfind('\n') + 1);
}

Process::Process(const Arguments& arguments, const Variables& variables) {
  Arguments words = {"env"};
  for (const auto& [name, value] : variables) {
    words.push_back(detail::concat(name, "=", value));
  }
  words = words + arguments;
  std::vector<char*> argv;
  argv.reserve(words.size() + 1);
  for (std::string& word : words) {
    argv.push_back(word.data());
  }
  argv.push_back(nullptr);

  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_addopen(&files, 0, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&files, 1, (folder_.path() / "out").c_str(), O_WRONLY | O_CREAT,
                                   0600);
  posix_spawn_file_actions_addopen(&files, 2, (folder_.path() / "err").c_str(), O_WRONLY | O_CREAT,
                                   0600);
  const int error = posix_spawnp(&id_, "env", &files, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&files);
  if (error != 0) {
    throw std::system_error(error, std::generic_category(), "cannot start a program");
  }
}

Process::~Process() {
  if (id_ > 0) {
    signal(SIGKILL);
    waitpid(id_, nullptr, 0);
  }
}

void Process::signal(int number) const {
  if (id_ > 0) {
    kill(id_, number);
  }
}

bool Process::has_ended() const {
  siginfo_t end{};
  return waitid(P_PID, id_, &end, WEXITED | WNOHANG | WNOWAIT) != 0 || end.si_pid != 0;
}

bool Process::wait_for(const std::string& text, int times) const {
  while (true) {
    const bool last_look = has_ended() || Clock::now() - start_ > kPatience;
    const std::string out = read_file(folder_.path() / "out");
    std::size_t found = out.find(text);
    for (int time = 1; time < times && found != std::string::npos; ++time) {
      found = out.find(text, found + 1);
    }
    if (found != std::string::npos) {
      return true;
    }
    if (last_look) {
      return false;
    }
    std::this_thread::sleep_for(kPoll);
  }
}

Outcome Process::finish() {
  while (!has_ended() && Clock::now() - start_ < kPatience) {
    std::this_thread::sleep_for(kPoll);
  }
  signal(SIGKILL);
  int status = 0;
  waitpid(std::exchange(id_, -1), &status, 0);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status),
          read_file(folder_.path() / "out"), read_file(folder_.path() / "err"),
          std::chrono::duration<double>(Clock::now() - start_).count()};
}

std::string program(const std::string& name) {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path() / name;
}

Arguments launched(int processes, const Arguments& command) {
  return Arguments{program("detddp"), "run", "-n", std::to_string(processes), "--"} + command;
}

bool in_processes(int processes, const Variables& variables) {
  if (detail::variable("WORLD_SIZE")) {
    return true;
  }
  const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
  const Outcome outcome =
      run(launched(processes,
                   {std::filesystem::read_symlink("/proc/self/exe"),
                    detail::concat("--gtest_filter=", test.test_suite_name(), ".", test.name())}),
          variables);
  EXPECT_EQ(outcome.status, 0) << outcome.out << outcome.err;
  EXPECT_NE(outcome.out.find("[  PASSED  ] 1 test"), std::string::npos) << outcome.out;
  return false;
}

Arguments operator+(Arguments first, const Arguments& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

std::string read_file(const std::filesystem::path& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

void write_file(const std::filesystem::path& path, const std::string& bytes) {
  std::filesystem::create_directories(path.parent_path());
  std::ofstream(path, std::ios::binary) << bytes;
}

}  // namespace detddp::test
