// The CUDA driver API, opened with dlopen on first use. Nothing here creates a context. The types
// are declared by hand so that building needs no toolkit; the driver's ABI keeps them fixed.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <optional>
#include <string>
#include <string_view>

#include "ckpt/base/device.h"

namespace ckpt::cuda {

using Result = int;
using Handle = void*;  ///< A context, stream or event.
using Address = const void*;

inline constexpr unsigned kStreamNonBlocking = 1;
inline constexpr unsigned kEventBlockingSync = 1;
inline constexpr unsigned kEventDisableTiming = 2;
inline constexpr unsigned kRegisterPortable = 1;
inline constexpr int kMemoryTypeUnified = 4;
inline constexpr int kCaptureModeRelaxed = 2;
inline constexpr int64_t kMaxPitch = INT32_MAX;

/// CUDA_MEMCPY2D.
struct Copy2D {
  struct End {
    size_t x = 0;
    size_t y = 0;
    int memory_type = kMemoryTypeUnified;
    Address host = nullptr;
    Address device = nullptr;  ///< With kMemoryTypeUnified, a host or device address.
    Handle array = nullptr;
    size_t pitch = 0;
  };

  End from;
  End to;
  size_t width = 0;
  size_t height = 0;
};

/// CUmemcpyAttributes.
struct CopyAttributes {
  int source_access_order = 1;          ///< CU_MEMCPY_SRC_ACCESS_ORDER_STREAM.
  std::array<int, 4> location_hints{};  ///< Only managed memory uses them.
  unsigned flags = 0;
};

struct Driver {
  Result (*cuInit)(unsigned);
  Result (*cuGetErrorString)(Result, const char**);
  Result (*cuDeviceGetCount)(int*);
  Result (*cuDeviceGet)(int*, int);
  Result (*cuDeviceGetName)(char*, int, int);
  Result (*cuDeviceGetUuid)(unsigned char*, int);  ///< Writes 16 bytes.
  Result (*cuDeviceGetPCIBusId)(char*, int, int);
  Result (*cuDeviceGetAttribute)(int*, int, int);
  Result (*cuDevicePrimaryCtxGetState)(int, unsigned*, int*);
  Result (*cuDevicePrimaryCtxRetain)(Handle*, int);
  Result (*cuCtxGetDevice)(int*);
  Result (*cuCtxPushCurrent)(Handle);
  Result (*cuCtxPopCurrent)(Handle*);
  Result (*cuMemGetInfo)(size_t*, size_t*);
  Result (*cuMemGetAddressRange)(Address*, size_t*, Address);
  Result (*cuMemAlloc)(void**, size_t);
  Result (*cuMemHostRegister)(void*, size_t, unsigned);
  Result (*cuMemHostUnregister)(void*);
  Result (*cuStreamCreate)(Handle*, unsigned);
  Result (*cuStreamIsCapturing)(Handle, int*);
  Result (*cuThreadExchangeStreamCaptureMode)(int*);
  Result (*cuStreamSynchronize)(Handle);
  Result (*cuEventCreate)(Handle*, unsigned);
  Result (*cuEventRecord)(Handle, Handle);
  Result (*cuEventQuery)(Handle);
  Result (*cuEventSynchronize)(Handle);
  Result (*cuEventDestroy)(Handle);
  Result (*cuMemcpyHtoDAsync)(Address, Address, size_t, Handle);
  Result (*cuMemcpyDtoHAsync)(Address, Address, size_t, Handle);
  Result (*cuMemcpyAsync)(Address, Address, size_t, Handle);
  Result (*cuMemcpy2DAsync)(const Copy2D*, Handle);
  /// Null if the driver is older than CUDA 12.8.
  Result (*cuMemcpyBatchAsync)(Address*, Address*, size_t*, size_t, CopyAttributes*, size_t*,
                               size_t, size_t*, Handle);
};

/// Throws kDevice if there is no driver or no GPU, or in a child forked after CUDA started.
const Driver& get_driver();

enum class Status { kNoDriver, kNotStarted, kStarted };

/// Whether anything in this process has started CUDA. Does not start it.
Status get_status();

/// Initializes CUDA. Returns true if a driver exists and cuInit fails, unless for lack of GPUs.
bool has_driver_init_failed();

/// The driver's description of `result`, with its number.
std::string format_error(Result result);

/// Throws kDevice unless `result` is success: "cannot <action> <device>: <cause>".
void check(Result result, std::string_view action, Device device);

/// The visible GPUs; 0 without a driver.
int get_device_count();

/// The GPU of this thread's current context.
std::optional<Device> get_current_device();

/// Makes a GPU's primary context current on this thread, in relaxed capture mode, so that driver
/// calls do not invalidate another thread's CUDA graph capture. Throws kDevice if the process has
/// no context on that GPU.
class ContextScope {
 public:
  explicit ContextScope(Device device);
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope();

 private:
  int capture_mode_ = kCaptureModeRelaxed;  // The thread's previous mode, once constructed.
};

/// Calls `free` in the context of `device` and ignores errors: after a device fault, every call
/// fails.
void release(Device device, const auto& free) noexcept {
  try {
    const ContextScope scope(device);
    free();
  } catch (const std::exception&) {
  }
}

}  // namespace ckpt::cuda
