#pragma once

#include <string>
#include <vector>

namespace detddp::detail {

/// While it lives, every thread's products and convolutions run on detddp's kernels, oneDNN, NNPACK
/// and flash attention are off, and an operator that is not known to be portable throws `Error`.
class PortableMode {
 public:
  /// Throws `Error` as `pin_kernel_choice` does, or if no operator has one of the `allowed` names.
  explicit PortableMode(const std::vector<std::string>& allowed);
  ~PortableMode();
  PortableMode(const PortableMode&) = delete;
  PortableMode& operator=(const PortableMode&) = delete;

  /// Throws `Error`, on behalf of `who`, if one of those libraries has been turned on again, or
  /// this thread's floating-point modes are not the default ones.
  static void check_settings(std::string_view who);

 private:
  bool outer_onednn_;
  bool outer_nnpack_;
  bool outer_flash_attention_;
};

}  // namespace detddp::detail
