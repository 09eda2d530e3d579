#pragma once

#include <memory>
#include <vector>

#include "device/cuda/cuda_streams.h"
#include "device/device_backend.h"
#include "device/host/host_buffer.h"

namespace ckpt {

/// The copies of a snapshot whose source tensors are on one GPU. They end in `arena`.
class GpuSnapshot {
 public:
  /// The work that writes the source tensors must have ended.
  GpuSnapshot(Device device, HostBuffer& arena);

  [[nodiscard]] Device device() const { return stream_.device; }

  /// Assigns `size` bytes of the arena, which follow those of the previous call, to `view`. Its
  /// strides are in descending order.
  void add_source(View view, int64_t offset, int64_t size, bool is_deferred);

  /// With `uses_device_memory`, starts copying as much as the budget allows within the GPU. Starts
  /// copying the rest to the host, except what is deferred.
  void start_copies(bool uses_device_memory);

  /// Waits for those copies. Making only the caller's stream wait for them would let a write on
  /// another stream reach the snapshot.
  void wait() { backend_->wait(); }

  [[nodiscard]] bool has_deferred_copies() const;
  void copy_deferred();

  /// Moves the copies within the GPU to the host, and frees each when it has arrived.
  void drain();

  [[nodiscard]] bool needs_pinning() const;
  void pin();

 private:
  struct SourceView {
    View view;
    int64_t offset;
  };

  enum class Stage { kImmediate, kDeferred, kOnDevice, kOnHost };

  /// A range of the arena within one of its slices.
  struct Segment {
    int64_t begin;
    int64_t end;
    Stage stage;
    std::shared_ptr<std::byte> device_copy{};
  };

  void copy_within_device();
  void copy_to_host(Stage stage);
  void copy_to_pageable(const std::vector<Segment*>& segments);
  void for_each_source(const Segment& segment, int64_t begin, int64_t end, const auto& visit) const;

  SharedStream& stream_;
  HostBuffer& arena_;
  std::vector<SourceView> sources_;
  std::vector<Segment> segments_;
  std::unique_ptr<DeviceBackend> backend_;  // Last, so that its copies end before memory is freed.
};

}  // namespace ckpt
