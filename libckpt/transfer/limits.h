#pragma once

#include <algorithm>

#include "ckpt/storage/storage.h"
#include "device/transfer_worker.h"

namespace ckpt {

/// Returns true for storage, such as an object store, whose throughput depends on few, large and
/// concurrent requests instead of on the CPUs.
inline bool is_latency_bound(const StorageLimits& limits) { return limits.concurrency > 0; }

/// Returns the size of a worker's buffer, which is the maximum size of a request.
inline int64_t choose_buffer_bytes(const StorageLimits& limits) {
  if (!is_latency_bound(limits)) return StagingBuffer::kBytes;
  return std::clamp(align_up(limits.request_bytes), StagingBuffer::kBytes, HostBuffer::kSliceBytes);
}

/// A long transfer of local files gets more workers, which hides more of the devices' latency.
inline WorkerLimits choose_worker_limits(const StorageLimits& limits, size_t request_count,
                                         bool uses_second_buffer) {
  constexpr size_t kMinRequestsPerWorker = 8;
  const size_t max_count = is_latency_bound(limits)
                               ? limits.concurrency
                               : std::clamp(request_count / kMinRequestsPerWorker,
                                            kDefaultWorkerCount, 2 * kDefaultWorkerCount);
  return {max_count, choose_buffer_bytes(limits), uses_second_buffer};
}

/// The limits for writing from a Source, whose reads take a second buffer in each worker.
inline WorkerLimits choose_copy_worker_limits(const StorageLimits& limits) {
  return choose_worker_limits(limits, /*request_count=*/0, /*uses_second_buffer=*/true);
}

}  // namespace ckpt
