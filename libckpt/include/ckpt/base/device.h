#pragma once

#include <map>
#include <string>

namespace ckpt {

/// The host, a GPU identified by its ordinal in this process, or "meta" (a shape without data).
struct Device {
  int index = -1;

  static constexpr Device host() { return {-1}; }
  static constexpr Device meta() { return {-2}; }

  [[nodiscard]] bool is_gpu() const { return index >= 0; }
  [[nodiscard]] std::string name() const {
    return is_gpu() ? "cuda:" + std::to_string(index) : *this == host() ? "cpu" : "meta";
  }

  bool operator==(const Device&) const = default;
  bool operator<(const Device& other) const { return index < other.index; }
};

/// The caller's CUstream on each GPU. Copies are ordered after the work queued there. A GPU that
/// is not listed uses its default stream.
using Streams = std::map<Device, void*>;

}  // namespace ckpt
