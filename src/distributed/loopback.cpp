#include "distributed/loopback.h"

#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <memory>
#include <system_error>

#include "support/error.h"

namespace detddp::detail {
namespace {

using Addresses = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

// Null if there is none.
Addresses resolve(const std::string& host, int port, int flags) {
  const addrinfo hints{.ai_flags = flags, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int error = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found);
  return {error == 0 ? found : nullptr, freeaddrinfo};
}

}  // namespace

std::optional<std::string> loopback_address(const std::string& host) {
  std::optional<std::string> chosen;
  const Addresses addresses = resolve(host, 0, 0);
  for (const addrinfo* next = addresses.get(); next != nullptr; next = next->ai_next) {
    std::array<char, NI_MAXHOST> text{};
    getnameinfo(next->ai_addr, next->ai_addrlen, text.data(), text.size(), nullptr, 0,
                NI_NUMERICHOST);
    const std::string address = text.data();
    if (address != "::1" && !address.starts_with("127.") && !address.starts_with("::ffff:127.")) {
      return std::nullopt;
    }
    // Containers often list ::1 without having it.
    if (!chosen || chosen == "::1") {
      chosen = address;
    }
  }
  return chosen;
}

bool is_loopback_everywhere(const std::string& host) {
  return loopback_address(host) &&
         (resolve(host, 0, AI_NUMERICHOST) || strcasestr(host.c_str(), "localhost") != nullptr);
}

int listen_on(const std::string& numeric_address, int port) {
  const Addresses address = resolve(numeric_address, port, AI_NUMERICHOST);
  TORCH_INTERNAL_ASSERT(address, numeric_address);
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

}  // namespace detddp::detail
