#include "distributed/job_store.h"

#include "base/throw_error.h"

namespace ckpt {

// A compare_set() that cannot match modifies nothing, and does not block.
std::optional<std::string> JobStore::get(const std::string& key) {
  constexpr const char* kAbsent = "\x01libckpt: absent";
  std::string value = compare_set(key, kAbsent, kAbsent);
  return value == kAbsent ? std::nullopt : std::optional(std::move(value));
}

std::string JobStore::set_once(const std::string& key, const std::string& value) {
  return compare_set(key, "", value);
}

void JobStore::throw_store_unreachable(const std::string& cause) {
  throw_error(ErrorCode::kInterrupted,
              "lost the job's store, so rank 0 or its launcher has probably exited: {}", cause);
}

}  // namespace ckpt
