// The library's own CUDA streams, and waiting for the caller's.
#pragma once

#include <cstddef>
#include <mutex>

#include "ckpt/base/device.h"
#include "ckpt/base/progress.h"

namespace ckpt {

struct CudaStream {
  Device device;
  void* handle = nullptr;  ///< A CUstream. Null is the legacy default stream.
};

/// A non-blocking stream that lasts as long as the process. Any number of threads may use it.
struct SharedStream : CudaStream {
  /// Held while a temporary device buffer exists, which limits those to one for each stream.
  std::mutex temporary_buffer_mutex{};
};

/// The first of these calls for a GPU creates all of its streams.
SharedStream& get_transfer_stream(Device device, size_t worker_index);
SharedStream& get_snapshot_stream(Device device);

/// Throws kInvalid if a CUDA graph is being captured on `stream`, or on any of `streams`.
void reject_stream_capture(const CudaStream& stream);
void reject_stream_capture(const Streams& streams);

/// Blocks until the work that is queued on the caller's `stream` now has ended. That work can be a
/// collective that never ends, so this polls, and calls `on_progress`, whose exception ends the
/// wait. Throws kInvalid during a capture.
void wait_for_stream(const CudaStream& stream, const ProgressCallback& on_progress);

/// Waking a sleeping thread takes about 0.1 ms, during which a stream with one user is idle.
enum class WaitMode { kSleep, kSpin };

class CudaEvent {
 public:
  explicit CudaEvent(Device device, WaitMode wait_mode = WaitMode::kSleep);
  CudaEvent(const CudaEvent&) = delete;
  CudaEvent& operator=(const CudaEvent&) = delete;
  ~CudaEvent();

  /// Records the work queued on `stream` so far.
  void record(const CudaStream& stream);

  /// Whether the recorded work has ended.
  [[nodiscard]] bool is_complete() const;

  /// Blocks until the recorded work has ended.
  void synchronize() const;

 private:
  Device device_;
  void* handle_ = nullptr;
};

}  // namespace ckpt
