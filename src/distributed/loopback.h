#pragma once

#include <optional>
#include <string>

namespace detddp::detail {

/// The numeric address of `host`, if it has none but loopback addresses here.
std::optional<std::string> loopback_address(const std::string& host);

/// Whether `host` means loopback on every machine. A machine's own name often does so on it alone.
bool is_loopback_everywhere(const std::string& host);

/// Returns a listening socket. Throws `Error` with the system's reason.
int listen_on(const std::string& numeric_address, int port);

}  // namespace detddp::detail
