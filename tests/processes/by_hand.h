#pragma once

// Starts test_worker's processes as a user would by hand, with no launcher to clean up after them.

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <functional>
#include <list>
#include <string>
#include <vector>

#include "support/programs.h"

namespace detddp::test {

/// A loopback port that is in use while this lives, and free afterwards.
class BusyPort {
 public:
  BusyPort() {
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof(address);
    auto* generic = reinterpret_cast<sockaddr*>(&address);
    if (bind(socket_, generic, size) != 0 || listen(socket_, 1) != 0 ||
        getsockname(socket_, generic, &size) != 0) {
      throw std::system_error(errno, std::generic_category(), "cannot open a port");
    }
    number_ = std::to_string(ntohs(address.sin_port));
  }
  ~BusyPort() { close(socket_); }
  BusyPort(const BusyPort&) = delete;
  BusyPort& operator=(const BusyPort&) = delete;

  const std::string& number() const { return number_; }

 private:
  int socket_ = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  std::string number_;
};

inline Arguments worker(const Arguments& arguments) {
  return Arguments{program("test_worker")} + arguments;
}

using Adjust = std::function<void(int process, Variables& variables)>;

inline std::list<Process> start_by_hand(int processes, const Arguments& arguments,
                                        const Adjust& adjust) {
  const std::string port = BusyPort().number();
  std::list<Process> started;
  for (int process = 0; process < processes; ++process) {
    Variables variables = {{"RANK", std::to_string(process)},
                           {"WORLD_SIZE", std::to_string(processes)},
                           {"MASTER_ADDR", "127.0.0.1"},
                           {"MASTER_PORT", port}};
    adjust(process, variables);
    started.emplace_back(worker(arguments), variables);
  }
  return started;
}

inline std::vector<Outcome> run_by_hand(int processes, const Arguments& arguments,
                                        const Adjust& adjust) {
  std::vector<Outcome> outcomes;
  for (Process& process : start_by_hand(processes, arguments, adjust)) {
    outcomes.push_back(process.finish());
  }
  return outcomes;
}

}  // namespace detddp::test
