// The state shared by all three APIs. The driver API is implemented on it directly, and the
// runtime API on the driver API. Unless noted, call these only inside run_api_call().
#pragma once

#include <cuda.h>

#include <cstdlib>
#include <functional>
#include <mutex>
#include <new>
#include <string>

/// A visible device and its primary context, the only kind simulated. Never freed.
struct CUctx_st {
  int ordinal = 0;
  int physical = 0;
  int references = 0;  // The context exists while this is positive.
  bool held_by_runtime = false;
  int lock_fd = -1;
  size_t bytes_used = 0;
};

namespace simgpu {

inline constexpr size_t kDeviceBytes = size_t{16} << 30;
inline constexpr char kDeviceName[] = "simgpu";
inline std::mutex state_mutex;

// devices.cc. The first four need no lock.
bool is_initialized();  // False before cuInit, and in a child forked after it.
int get_physical_count();
std::string format_uuid(int physical);
/// Takes the lock. Makes a context current as the runtime does, creating it if necessary. The
/// device is `*ordinal` or, if `ordinal` is null, the thread's current device (initially 0).
CUresult bind_runtime_context(const int* ordinal = nullptr);
CUcontext get_current_context();

// streams.cc
/// Enqueues `work` on `stream`. If `wait` is set, runs it and its dependencies before returning.
void submit(CUstream stream, std::function<void()> work, bool wait);
void finish_streams(CUcontext context);  // Null means every context.
void destroy_streams(CUcontext context);

// capture.cc
/// For a call that CUDA prohibits during a capture: unless this thread is in relaxed mode,
/// invalidates every capture and throws.
void check_capture_safety();

// counters.cc
void count_call(const char* category);

// memory.cc
/// Returns the host memory that backs a device range. Throws unless it lies in one allocation.
char* resolve_device_range(CUdeviceptr address, size_t size);
void free_memory(CUcontext context);

// entry_points.cc. Logs once per name; needs no lock.
CUresult report_unsupported(const char* name);

inline void require(bool condition, CUresult error = CUDA_ERROR_INVALID_VALUE) {
  if (!condition) throw error;
}

inline bool is_flag_set(const char* variable) {
  const char* value = std::getenv(variable);
  return value && std::string(value) == "1";
}

/// Dereferences a pointer argument. Throws if it is null.
template <class T>
T& dereference(T* pointer) {
  require(pointer != nullptr);
  return *pointer;
}

/// Runs one driver call under the lock, and turns what it throws into its result. The entry points
/// that use it get their C linkage and versioned names from cuda.h.
CUresult run_api_call(auto body) {
  if (!is_initialized()) return CUDA_ERROR_NOT_INITIALIZED;
  std::lock_guard lock(state_mutex);
  try {
    body();
    return CUDA_SUCCESS;
  } catch (CUresult error) {
    return error;
  } catch (const std::bad_alloc&) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
}

}  // namespace simgpu
