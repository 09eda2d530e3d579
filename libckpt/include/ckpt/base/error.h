#pragma once

#include <stdexcept>
#include <string>

namespace ckpt {

enum class ErrorCode {
  kInvalid,      ///< An argument or a state is invalid.
  kNotFound,     ///< There is no checkpoint at the path.
  kIo,           ///< The storage failed. The checkpoint itself may be intact.
  kDamaged,      ///< A digest does not match, or a file is missing, truncated or malformed.
  kVersion,      ///< The checkpoint needs a newer release.
  kMismatch,     ///< The checkpoint does not match the target state, or ranks disagree.
  kTimeout,      ///< A rank did not join an operation, or stopped making progress.
  kBusy,         ///< Another running save has locked the path.
  kChanged,      ///< The checkpoint was overwritten while it was being read.
  kDevice,       ///< A GPU is missing or failed.
  kInterrupted,  ///< Another rank was interrupted or lost.
  kLaunch,       ///< The job was started in a way that would hang or fail.
};

/// The exception type of libckpt. The message states the failure, its location and a remedy.
class Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}

  [[nodiscard]] ErrorCode code() const { return code_; }

 private:
  ErrorCode code_;
};

}  // namespace ckpt
