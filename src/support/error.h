#pragma once

#include <detddp/error.h>

#include <cstdint>
#include <exception>
#include <locale>
#include <sstream>
#include <string>
#include <string_view>

namespace detddp::detail {

/// In no locale: the text goes into files, digests and messages between processes.
template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return std::move(text).str();
}

template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw Error(concat(parts...));
}

/// Throws unless `value` is in [low, high]. `what` names the setting.
void check_range(std::string_view what, std::int64_t value, std::int64_t low, std::int64_t high);

/// The exception's message, without LibTorch's backtrace.
std::string describe(const std::exception_ptr& exception);

}  // namespace detddp::detail
