#pragma once

#include <memory>

#include "device/host/host_buffer.h"

namespace ckpt {

/// A buffer leased from the process's pool, through which tensor data is copied to or from a file.
/// It stays pinned once a GPU has used it.
class StagingBuffer {
 public:
  /// The default size.
  static constexpr int64_t kBytes = 4 << 20;

  /// `size` is at most HostBuffer::kSliceBytes.
  explicit StagingBuffer(int64_t size = kBytes);
  StagingBuffer(const StagingBuffer&) = delete;
  StagingBuffer& operator=(const StagingBuffer&) = delete;
  ~StagingBuffer();

  [[nodiscard]] std::byte* data() const { return buffer_->data(); }
  [[nodiscard]] int64_t size() const { return buffer_->size(); }
  void pin(Device device) { buffer_->pin_slice(0, device); }

 private:
  std::unique_ptr<HostBuffer> buffer_;
};

}  // namespace ckpt
