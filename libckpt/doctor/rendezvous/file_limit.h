// The open file limit. The rendezvous server and the job's store each need one socket per rank.
#pragma once

#include <sys/resource.h>

#include <optional>

#include "ckpt/doctor/report.h"

namespace ckpt::doctor {

/// Returns a warning if the soft limit is too low for `world_size`, or an error if the hard limit
/// is.
std::optional<Finding> check_file_limit(int world_size);

/// Raises this process's soft limit to the hard limit for the lifetime of the object.
class ScopedFileLimit {
 public:
  ScopedFileLimit();
  ScopedFileLimit(const ScopedFileLimit&) = delete;
  ScopedFileLimit& operator=(const ScopedFileLimit&) = delete;
  ~ScopedFileLimit();

 private:
  rlimit previous_limit_{};
};

}  // namespace ckpt::doctor
