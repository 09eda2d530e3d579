#include "device/host/host_memory.h"

#include <algorithm>
#include <fstream>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

namespace ckpt {
namespace {

using Path = std::filesystem::path;

/// The file names of one cgroup version.
struct CgroupFileNames {
  const char* mount;
  std::vector<const char*> limits;
  const char* usage;
  std::string stat_prefix;
};

// Returns the number after `key` on a line of `file`, or its first number if `key` is empty.
std::optional<int64_t> read_number(const Path& file, const std::string& key = {}) {
  std::ifstream lines(file);
  for (std::string line, token; std::getline(lines, line);) {
    std::istringstream tokens(line);
    if (!key.empty() && !(tokens >> token && token == key)) continue;
    if (int64_t number = 0; tokens >> number) return number;
  }
  return std::nullopt;
}

int64_t get_cgroup_available_bytes(const Path& group, const CgroupFileNames& names) {
  int64_t used_bytes = read_number(group / names.usage).value_or(0);
  for (const char* cache : {"active_file", "inactive_file"}) {
    used_bytes -= read_number(group / "memory.stat", names.stat_prefix + cache).value_or(0);
  }
  int64_t available_bytes = INT64_MAX;
  for (const char* name : names.limits) {
    if (const auto limit = read_number(group / name)) {
      available_bytes = std::min(available_bytes, *limit - std::max<int64_t>(used_bytes, 0));
    }
  }
  return available_bytes;
}

}  // namespace

int64_t get_available_memory(const Path& root) {
  const CgroupFileNames v1{
      "sys/fs/cgroup/memory", {"memory.limit_in_bytes"}, "memory.usage_in_bytes", "total_"};
  const CgroupFileNames v2{"sys/fs/cgroup", {"memory.max", "memory.high"}, "memory.current", ""};
  int64_t available_bytes = read_number(root / "proc/meminfo", "MemAvailable:").value_or(0) * 1024;
  std::ifstream lines(root / "proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(lines, id, ':') &&
                                          std::getline(lines, controllers, ':') &&
                                          std::getline(lines, path);) {
    if (!controllers.empty() && !controllers.contains("memory")) continue;
    const CgroupFileNames& names = controllers.empty() ? v2 : v1;
    Path group = root / names.mount;  // In a container, the mount root is the process's cgroup.
    available_bytes = std::min(available_bytes, get_cgroup_available_bytes(group, names));
    for (const Path& level : Path(path).relative_path()) {
      available_bytes =
          std::min(available_bytes, get_cgroup_available_bytes(group /= level, names));
    }
  }
  return std::max<int64_t>(available_bytes, 0);
}

}  // namespace ckpt
