#pragma once

#include <functional>
#include <iostream>
#include <mutex>
#include <set>
#include <string>
#include <utility>

namespace detddp::detail {

/// Tells the user, once for each topic, of something that is not an error. Thread-safe.
class Notices {
 public:
  using Handler = std::function<void(const std::string&)>;

  explicit Notices(Handler handler) : handler_(std::move(handler)) {}

  /// Returns whether the topic was new.
  bool report(const std::string& topic, const std::string& message) {
    const std::scoped_lock lock(mutex_);
    if (!reported_.insert(topic).second) {
      return false;
    }
    if (handler_) {
      handler_(message);
    } else {
      std::cerr << "detddp: " + message + "\n";
    }
    return true;
  }

 private:
  Handler handler_;
  // Recursive, since a handler may do something that is itself reported.
  std::recursive_mutex mutex_;
  std::set<std::string> reported_;
};

}  // namespace detddp::detail
