#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "ckpt/base/device.h"

namespace ckpt {

/// Host memory for tensor data: aligned for direct I/O, and not inherited by forked children.
class HostBuffer {
 public:
  /// The unit of pinning. Other threads' CUDA calls can block while a slice is being pinned. The
  /// driver rejects a copy that crosses the boundary of a pinned slice.
  static constexpr int64_t kSliceBytes = 64 << 20;

  explicit HostBuffer(int64_t size);
  HostBuffer(const HostBuffer&) = delete;
  HostBuffer& operator=(const HostBuffer&) = delete;
  ~HostBuffer();

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] int64_t size() const { return size_; }

  /// Whether the slice that contains byte `offset` is pinned.
  [[nodiscard]] bool is_pinned(int64_t offset) const;

  /// Pins the slice that contains byte `offset` for all GPUs, using the context of `device`. If
  /// pinning fails, copies are slower but correct, and the process logs one warning.
  void pin_slice(int64_t offset, Device device);

 private:
  int64_t size_;
  std::vector<Device> pinning_devices_;  // By slice; Device::host() if it is not pinned.
  void* mapping_;
  std::byte* data_;
};

}  // namespace ckpt
