#include "doctor/rendezvous/file_limit.h"

#include <fmt/format.h>

#include "base/strings.h"
#include "doctor/format_text.h"

namespace ckpt::doctor {

std::optional<Finding> check_file_limit(int world_size) {
  constexpr rlim_t kReservedFileCount = 32;
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  const rlim_t required_count = world_size + kReservedFileCount;
  if (limit.rlim_cur >= required_count) return std::nullopt;
  const bool fatal = limit.rlim_max < required_count;
  return Finding{"few_open_files",
                 fmt::format("A process may open only {} files, and the rendezvous server needs "
                             "one socket for each of the {}.",
                             limit.rlim_cur, pluralize(world_size, "rank")),
                 fatal
                     ? fmt::format("Raise the hard limit (`ulimit -Hn`, now {}) to {} or more, or "
                                   "give the container --ulimit nofile={}.",
                                   limit.rlim_max, 2 * required_count, 2 * required_count)
                     : fmt::format("Run `ulimit -n {}` before the job.", limit.rlim_max),
                 fatal};
}

ScopedFileLimit::ScopedFileLimit() {
  getrlimit(RLIMIT_NOFILE, &previous_limit_);
  const rlimit raised_limit{previous_limit_.rlim_max, previous_limit_.rlim_max};
  setrlimit(RLIMIT_NOFILE, &raised_limit);
}

ScopedFileLimit::~ScopedFileLimit() {
  // If two instances overlap, only the first restores the limit.
  if (previous_limit_.rlim_cur < previous_limit_.rlim_max) {
    setrlimit(RLIMIT_NOFILE, &previous_limit_);
  }
}

}  // namespace ckpt::doctor
