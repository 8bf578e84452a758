#include "support/error.h"

#include <c10/util/Exception.h>

namespace detddp::detail {

void check_range(std::string_view what, std::int64_t value, std::int64_t low, std::int64_t high) {
  if (value < low || value > high) {
    fail(what, " must be between ", low, " and ", high, ", but is ", value);
  }
}

std::string describe(const std::exception_ptr& exception) {
  try {
    std::rethrow_exception(exception);
  } catch (const c10::Error& error) {
    return error.what_without_backtrace();
  } catch (const std::exception& error) {
    return error.what();
  } catch (const StopRequested&) {
    return "the job was stopped, as DETDDP_STOP_AFTER asks";
  } catch (...) {
    return "an exception that is not a std::exception";
  }
}

}  // namespace detddp::detail
