// The restrictions of stream capture. No graph is built, and captured work still runs.
#include <map>
#include <utility>

#include "sim.h"

namespace simgpu {
namespace {

auto& captures = *new std::map<CUstream, CUstreamCaptureStatus>;
thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

}  // namespace

void check_capture_safety() {
  if (captures.empty() || thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
  for (auto& [stream, status] : captures) status = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
  throw CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

}  // namespace simgpu

using namespace simgpu;

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  if (!mode) return CUDA_ERROR_INVALID_VALUE;
  std::swap(*mode, thread_mode);
  return CUDA_SUCCESS;
}
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  return run_api_call([&] {
    require(stream && mode == CU_STREAM_CAPTURE_MODE_GLOBAL, CUDA_ERROR_NOT_SUPPORTED);
    require(captures.try_emplace(stream, CU_STREAM_CAPTURE_STATUS_ACTIVE).second);
  });
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return run_api_call([&] {
    const auto capture = captures.extract(stream);
    require(!capture.empty());
    require(capture.mapped() == CU_STREAM_CAPTURE_STATUS_ACTIVE,
            CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    dereference(graph) = nullptr;
  });
}
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return run_api_call([&] {
    dereference(status) =
        captures.contains(stream) ? captures[stream] : CU_STREAM_CAPTURE_STATUS_NONE;
  });
}
