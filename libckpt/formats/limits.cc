#include "formats/limits.h"

#include <fmt/format.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "base/throw_error.h"
#include "device/host/host_memory.h"
#include "formats/file_source.h"
#include "state/names.h"

namespace ckpt {
namespace {

// Smaller inputs are not checked, because the check reads several files in /proc and /sys.
constexpr int64_t kMinCheckedBytes = 64 << 20;

// Returns the bytes that the process can still map under RLIMIT_AS.
int64_t get_free_address_space() {
  rlimit limit{};
  if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur > INT64_MAX) return INT64_MAX;
  int64_t mapped_pages = 0;
  std::ifstream("/proc/self/statm") >> mapped_pages;
  return std::max<int64_t>(static_cast<int64_t>(limit.rlim_cur) - mapped_pages * getpagesize(), 0);
}

}  // namespace

void check_dimension_count(const TensorInfo& info, const std::string& name) {
  if (info.shape.size() <= kMaxDimensions) return;
  throw_error(ErrorCode::kInvalid,
              "cannot write {}: it has {} dimensions, and the limit is {}. Reshape it.",
              format_entry_name(name), info.shape.size(), kMaxDimensions);
}

std::optional<std::string> find_memory_shortage(int64_t value_count, int64_t required_bytes) {
  if (required_bytes < kMinCheckedBytes) return std::nullopt;
  const int64_t address_space = get_free_address_space();
  const int64_t available = std::min(address_space, get_available_memory());
  if (required_bytes <= available) return std::nullopt;
  return fmt::format(
      "has {} values, which need about {} MiB of memory, but the limit is {} MiB ({})", value_count,
      required_bytes >> 20, available >> 20,
      available == address_space ? "the address space left under `ulimit -v`"
                                 : "the memory available to this process");
}

}  // namespace ckpt
