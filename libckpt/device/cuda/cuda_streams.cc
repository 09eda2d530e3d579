#include "device/cuda/cuda_streams.h"

#include <array>
#include <chrono>
#include <map>
#include <thread>

#include "base/per_process.h"
#include "base/throw_error.h"
#include "device/cuda/cuda_driver.h"

namespace ckpt {
namespace {

// Workers share the bus, so they share streams too. With two, one stream's copy can run while the
// other packs a strided tensor.
constexpr size_t kTransferStreamCount = 2;
constexpr cuda::Result kNotReady = 600;
constexpr cuda::Result kStreamCaptureImplicit = 906;

/// The transfer streams, followed by the snapshot stream.
using StreamSet = std::array<SharedStream, kTransferStreamCount + 1>;

struct StreamRegistry {
  std::mutex mutex;
  std::map<Device, StreamSet> streams;
};

StreamSet& get_streams(Device device) {
  auto& registry = get_process_singleton<StreamRegistry>();
  const std::lock_guard guard(registry.mutex);
  StreamSet& streams = registry.streams[device];
  for (SharedStream& stream : streams) {
    if (stream.handle != nullptr) continue;
    const cuda::ContextScope scope(device);
    stream.device = device;
    cuda::check(cuda::get_driver().cuStreamCreate(&stream.handle, cuda::kStreamNonBlocking),
                "create a stream on", device);
  }
  return streams;
}

}  // namespace

SharedStream& get_transfer_stream(Device device, size_t worker_index) {
  return get_streams(device)[worker_index % kTransferStreamCount];
}

SharedStream& get_snapshot_stream(Device device) { return get_streams(device).back(); }

void reject_stream_capture(const CudaStream& stream) {
  const cuda::ContextScope scope(stream.device);
  int status = 0;
  const cuda::Result result = cuda::get_driver().cuStreamIsCapturing(stream.handle, &status);
  if (result == kStreamCaptureImplicit || (result == 0 && status != 0)) {
    throw_error(
        ErrorCode::kInvalid,
        "a CUDA graph is being captured on the current stream of {}, and a graph cannot contain a "
        "save or a restore. Move the call outside the captured region.",
        stream.device.name());
  }
  cuda::check(result, "query the current stream of", stream.device);
}

void reject_stream_capture(const Streams& streams) {
  for (const auto& [device, handle] : streams) reject_stream_capture(CudaStream{device, handle});
}

void wait_for_stream(const CudaStream& stream, const ProgressCallback& on_progress) {
  constexpr std::chrono::microseconds kPollInterval(50);
  constexpr int kPollsPerProgressCall = 500;
  reject_stream_capture(stream);
  CudaEvent event(stream.device);
  event.record(stream);
  for (int64_t poll_count = 1; !event.is_complete(); ++poll_count) {
    std::this_thread::sleep_for(kPollInterval);
    if (on_progress && poll_count % kPollsPerProgressCall == 0) on_progress(/*byte_count=*/0);
  }
}

CudaEvent::CudaEvent(Device device, WaitMode wait_mode) : device_(device) {
  const cuda::ContextScope scope(device_);
  const unsigned flags =
      cuda::kEventDisableTiming | (wait_mode == WaitMode::kSleep ? cuda::kEventBlockingSync : 0);
  cuda::check(cuda::get_driver().cuEventCreate(&handle_, flags), "create an event on", device_);
}

CudaEvent::~CudaEvent() {
  cuda::release(device_, [&] { cuda::get_driver().cuEventDestroy(handle_); });
}

void CudaEvent::record(const CudaStream& stream) {
  const cuda::ContextScope scope(device_);
  cuda::check(cuda::get_driver().cuEventRecord(handle_, stream.handle), "order copies on", device_);
}

bool CudaEvent::is_complete() const {
  const cuda::ContextScope scope(device_);
  const cuda::Result result = cuda::get_driver().cuEventQuery(handle_);
  if (result == kNotReady) return false;
  cuda::check(result, "finish the work queued on", device_);
  return true;
}

void CudaEvent::synchronize() const {
  const cuda::ContextScope scope(device_);
  cuda::check(cuda::get_driver().cuEventSynchronize(handle_), "finish a copy on", device_);
}

}  // namespace ckpt
