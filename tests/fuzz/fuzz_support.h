#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "formats/blobs.h"
#include "formats/format.h"
#include "planning/restore/device_map.h"

namespace ckpt::fuzz {

/// Returns a probe of an in-memory file.
inline PathProbe make_memory_probe(const uint8_t* data, size_t size) {
  const auto bytes = std::make_shared<const std::string>(reinterpret_cast<const char*>(data), size);
  PathProbe probe(get_default_storage(), "/nonexistent/input");
  probe.type = FileType::kFile;
  probe.file = make_memory_file(bytes);
  probe.size = std::ssize(*bytes);
  probe.head = bytes->substr(0, PathProbe::kHeadBytes);
  return probe;
}

/// Reads each tensor of at most kMaxBytes, as `load` would. Returns whether no tensor was skipped.
inline bool load(Source& source) {
  constexpr int64_t kMaxBytes = 1 << 16;
  bool small = true;
  for (const TensorAllocation& allocation : map_devices(source, {}, {}).allocations) {
    const TensorInfo& info = source.tensor(allocation.saved);
    if (info.bytes() > kMaxBytes) {
      small = false;
      continue;
    }
    std::vector<std::byte> bytes(info.bytes());
    const Read read{allocation.saved,
                    View::make_dense(bytes.data(), Box::from_shape(info.shape), info.dtype.size),
                    allocation.name};
    source.read({&read, 1}, {});
  }
  return small;
}

/// Runs `work` and ignores Error. Any other exception, or a sanitizer report, is a bug.
int run_ignoring_errors(const auto& work) {
  try {
    work();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
  return 0;
}

}  // namespace ckpt::fuzz
