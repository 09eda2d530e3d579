#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "ckpt/base/progress.h"
#include "device/device_backend.h"
#include "device/staging_buffer.h"

namespace ckpt {

/// Returns true if the CPU can access the elements of `view` in place, in row-major order.
inline bool is_contiguous_host_view(const View& view) {
  return !view.device.is_gpu() && view.is_dense() && view.sign_flips == 0;
}

/// The resources with which one thread copies between tensors and files: a staging buffer, and a
/// backend for each device. Copies are asynchronous until wait(). Not thread-safe.
class TransferWorker {
 public:
  TransferWorker(size_t worker_index, int64_t buffer_bytes)
      : worker_index_(worker_index), buffer_(buffer_bytes) {}

  [[nodiscard]] std::byte* buffer() const { return buffer_.data(); }

  /// Returns a second buffer of StagingBuffer::kBytes, for a codec. Copies may use it too.
  [[nodiscard]] std::byte* get_scratch_buffer();

  /// Starts copying `size` bytes of `source`, from byte `begin` in row-major order, to
  /// `destination` in host memory.
  void gather(const View& source, int64_t begin, int64_t size, std::byte* destination);

  /// Starts copying to `destination` the elements that it shares with a byte range of `chunk`.
  /// `source` holds that range in row-major order.
  void scatter(std::byte* source, const Box& chunk, int64_t begin, int64_t size,
               const View& destination);

  /// Starts copying between two views of the same box, on any devices. Overwrites buffer().
  /// `destination` must stay alive until wait().
  void copy(const View& source, const View& destination);

  /// Waits for the copies that were started.
  void wait();

 private:
  /// A range that copy() has gathered into the buffer, and has yet to scatter.
  struct StagedRange {
    const View* destination;
    int64_t begin;
    int64_t size;
    std::byte* bytes;
  };

  DeviceBackend& get_backend(Device device);

  /// Returns `size` bytes of buffer() that no pending copy() uses. Calls wait() if it is full.
  std::byte* allocate(int64_t size);

  size_t worker_index_;
  StagingBuffer buffer_;
  int64_t allocated_bytes_ = 0;
  std::vector<StagedRange> staged_ranges_;
  std::optional<StagingBuffer> scratch_buffer_;
  // Declared after the buffers, so that pending copies end before the buffers are released.
  std::map<Device, std::unique_ptr<DeviceBackend>> gpu_backends_;
};

/// The number of concurrent requests that saturates local storage, even on a small machine.
inline constexpr size_t kDefaultWorkerCount = 16;

/// The total size of the workers' buffers, over all concurrent transfers of the process.
inline constexpr int64_t kTransferMemoryBudget = 192 << 20;

struct WorkerLimits {
  size_t max_count = kDefaultWorkerCount;
  int64_t buffer_bytes = StagingBuffer::kBytes;  ///< The size of TransferWorker::buffer().
  /// Whether a task uses the scratch buffer, or the buffer of a nested transfer.
  bool uses_second_buffer = false;
};

/// parallel_for() with a TransferWorker for each thread. Copies on `devices` are ordered after the
/// work queued on `streams`, and have ended when this returns.
///
/// Uses as many workers as `limits` and the unreserved part of kTransferMemoryBudget allow. It
/// exceeds the budget by up to four workers instead of waiting for another transfer, which could be
/// waiting for other ranks.
///
/// `on_failure` is called on the thread of a task that fails, to wake tasks that wait for it.
void run_transfers(size_t task_count, const std::set<Device>& devices, const Streams& streams,
                   const ProgressCallback& on_progress,
                   const std::function<void(size_t task, TransferWorker& worker)>& run_task,
                   const WorkerLimits& limits = {}, const std::function<void()>& on_failure = {});

}  // namespace ckpt
