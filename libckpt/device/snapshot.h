#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "ckpt/state/state.h"
#include "device/cuda/gpu_snapshot.h"
#include "device/host/host_snapshot.h"

namespace ckpt {

/// A copy of a state's tensors in host memory that the process keeps from one snapshot to the next.
/// Only one may be in use at a time.
class Snapshot {
 public:
  struct Options {
    std::span<const TensorId> deferred_tensors;  ///< Left for copy_deferred().
    bool uses_device_memory = false;  ///< GPU tensors go to spare memory on their GPU first.
    int64_t max_bytes = INT64_MAX;
    std::function<bool(int64_t bytes)> can_allocate;  ///< Whether the host has `bytes` to spare.
    ProgressCallback on_progress;  ///< Called while waiting for the work on the state's streams.
  };

  /// Points the state's views at their copies, which are valid once copy_deferred() and drain()
  /// have returned. All but the deferred tensors may change when this returns, on any stream.
  /// Returns null, and leaves `state` unchanged, if the host has too little memory.
  static std::unique_ptr<Snapshot> take(State& state, const Options& options);

  [[nodiscard]] bool has_gpu_tensors() const { return !gpus_.empty(); }

  /// Whether the source tensors are still needed.
  [[nodiscard]] bool has_deferred_copies() const;

  void copy_deferred();

  /// Moves what is in GPU memory to the host.
  void drain();

  [[nodiscard]] bool needs_pinning() const;

  /// Pins the memory that holds GPU tensors, which makes the next snapshot faster. The copies may
  /// be read meanwhile.
  void pin();

 private:
  std::vector<HostCopy> deferred_host_copies_;
  std::vector<std::unique_ptr<GpuSnapshot>> gpus_;
};

}  // namespace ckpt
