#include "distributed/store.h"

#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <cerrno>
#include <map>
#include <memory>
#include <system_error>

#include "support/error.h"

namespace detddp::detail {
namespace {

using StorePtr = c10::intrusive_ptr<c10d::Store>;

// TCPStore listens on every interface unless it is handed a bound socket.
int bind_to_loopback(const Launch& launch) {
  const addrinfo hints{.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error =
          getaddrinfo(launch.host.c_str(), std::to_string(launch.port).c_str(), &hints, &found)) {
    fail(gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> address(found, freeaddrinfo);
  const int listener = socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const int yes = 1;
  if (listener < 0 || setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes)) != 0 ||
      bind(listener, address->ai_addr, address->ai_addrlen) != 0 ||
      listen(listener, SOMAXCONN) != 0) {
    const std::error_code error(errno, std::generic_category());
    close(listener);
    fail(error.message());
  }
  return listener;
}

StorePtr open_tcp_store(Launch launch, std::chrono::milliseconds timeout) {
  if (launch.host == "localhost" && launch.process_0_serves_store) {
    launch.host = "127.0.0.1";
  }
  const bool serves = launch.process == 0 && launch.process_0_serves_store;
  c10d::TCPStoreOptions options{
      .port = launch.port, .isServer = serves, .waitWorkers = false, .timeout = timeout};
  try {
    if (serves && is_loopback(launch.host)) {
      options.masterListenFd = bind_to_loopback(launch);
    }
    return c10::make_intrusive<c10d::TCPStore>(launch.host, options);
  } catch (const std::exception&) {
    fail("Job: process ", launch.process, serves ? " cannot listen on " : " cannot reach ",
         launch.host, " port ", launch.port, " (", describe(std::current_exception()), "); ",
         serves ? "set MASTER_PORT to a free port, and MASTER_ADDR to this host"
                : "check MASTER_ADDR and MASTER_PORT, and that process 0 has started");
  }
}

}  // namespace

StorePtr open_store(const Launch& launch, std::chrono::milliseconds timeout) {
  // Kept for the life of the process: a peer's next Job may arrive before this one has ended.
  static auto* const stores = new std::map<std::string, StorePtr>;
  StorePtr& store = (*stores)[launch.store_file.value_or(concat(launch.host, ":", launch.port))];
  if (!store && launch.store_file) {
    store = c10::make_intrusive<c10d::FileStore>(*launch.store_file, -1);
  } else if (!store) {
    store = open_tcp_store(launch, timeout);
  }
  return store;
}

}  // namespace detddp::detail
