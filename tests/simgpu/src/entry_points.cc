// Symbol lookup, error text, and the log of unsupported calls.
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <set>
#include <string_view>

#include "generated.h"
#include "sim.h"

namespace {

// The driver API and the runtime API use the same codes for these errors.
struct ErrorText {
  int code;
  const char *driver_name, *runtime_name, *text;
};
#define ERROR(driver, runtime, text) {driver, #driver, #runtime, text}
constexpr ErrorText kErrors[] = {
    ERROR(CUDA_SUCCESS, cudaSuccess, "no error"),
    ERROR(CUDA_ERROR_INVALID_VALUE, cudaErrorInvalidValue, "invalid argument"),
    ERROR(CUDA_ERROR_OUT_OF_MEMORY, cudaErrorMemoryAllocation, "out of memory"),
    ERROR(CUDA_ERROR_NOT_INITIALIZED, cudaErrorInitializationError, "initialization error"),
    ERROR(CUDA_ERROR_DEVICE_UNAVAILABLE, cudaErrorDevicesUnavailable,
          "CUDA-capable device(s) is/are busy or unavailable"),
    ERROR(CUDA_ERROR_NO_DEVICE, cudaErrorNoDevice, "no CUDA-capable device is detected"),
    ERROR(CUDA_ERROR_INVALID_DEVICE, cudaErrorInvalidDevice, "invalid device ordinal"),
    ERROR(CUDA_ERROR_INVALID_CONTEXT, cudaErrorDeviceUninitialized, "invalid device context"),
    ERROR(CUDA_ERROR_ECC_UNCORRECTABLE, cudaErrorECCUncorrectable,
          "uncorrectable ECC error encountered"),
    ERROR(CUDA_ERROR_INVALID_HANDLE, cudaErrorInvalidResourceHandle, "invalid resource handle"),
    ERROR(CUDA_ERROR_NOT_FOUND, cudaErrorSymbolNotFound, "named symbol not found"),
    ERROR(CUDA_ERROR_NOT_READY, cudaErrorNotReady, "device not ready"),
    ERROR(CUDA_ERROR_CONTEXT_IS_DESTROYED, cudaErrorContextIsDestroyed, "context is destroyed"),
    ERROR(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED, cudaErrorHostMemoryAlreadyRegistered,
          "part or all of the requested memory range is already mapped"),
    ERROR(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED, cudaErrorHostMemoryNotRegistered,
          "pointer does not correspond to a registered memory region"),
    ERROR(CUDA_ERROR_NOT_SUPPORTED, cudaErrorNotSupported, "operation not supported"),
};

ErrorText find_error_text(int code) {
  for (const ErrorText& error : kErrors)
    if (error.code == code) return error;
  return {code, nullptr, "unrecognized error code", nullptr};
}

CUresult set_text_result(const char** result, const char* text) {
  if (result) *result = text;
  return result && text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// Returns the number of revisions of function `name` that are newer than `version`.
int count_newer_revisions(int version, std::string_view name) {
  int count = 0;
  for (const simgpu::Revision* revision = simgpu::kRevisions; revision->name; ++revision)
    count += revision->version > version && revision->name == name;
  return count;
}

}  // namespace

CUresult simgpu::report_unsupported(const char* name) {
  static std::mutex mutex;
  static auto& logged = *new std::set<std::string>;
  std::lock_guard lock(mutex);
  if (logged.insert(name).second) fprintf(stderr, "simgpu: %s is not supported\n", name);
  return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuGetErrorName(CUresult code, const char** name) {
  return set_text_result(name, find_error_text(code).driver_name);
}
CUresult cuGetErrorString(CUresult code, const char** text) {
  return set_text_result(text, find_error_text(code).text);
}
const char* cudaGetErrorName(cudaError_t code) { return find_error_text(code).runtime_name; }
const char* cudaGetErrorString(cudaError_t code) {
  return find_error_text(code).text ?: cudaGetErrorName(code);
}
CUresult cuDriverGetVersion(int* version) {
  if (!version) return CUDA_ERROR_INVALID_VALUE;
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

// PyTorch subscribes to the driver's log to enrich its error messages. This log is always empty.
CUresult cuLogsRegisterCallback(CUlogsCallback callback, void*, CUlogsCallbackHandle* handle) {
  if (!callback) return CUDA_ERROR_INVALID_VALUE;
  if (handle) *handle = reinterpret_cast<CUlogsCallbackHandle>(callback);
  return CUDA_SUCCESS;
}
CUresult cuLogsUnregisterCallback(CUlogsCallbackHandle) { return CUDA_SUCCESS; }

CUresult cuGetProcAddress(const char* name, void** function, int version, cuuint64_t,
                          CUdriverProcAddressQueryResult* status) {
  if (!name || !function || version > CUDA_VERSION) return CUDA_ERROR_INVALID_VALUE;
  static void* const self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *function = nullptr;
  int to_skip = count_newer_revisions(version, name);
  if (name == std::string_view("cuMemcpyBatchAsync") && simgpu::is_flag_set("SIMGPU_NO_BATCH")) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  for (const char* suffix : {"_v4", "_v3", "_v2", ""}) {
    void* symbol = dlsym(self, (std::string(name) + suffix).c_str());
    if (symbol && to_skip-- == 0) *function = symbol;
  }
  dlerror();
  if (status)
    *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return CUDA_SUCCESS;
}

// Unsuffixed names that CUDA 12 callers still use. Other old names, such as cuMemAlloc, are stubs.
#undef cuGetProcAddress
#undef cuDeviceGetUuid
#undef cuEventElapsedTime
#undef cuMemcpyBatchAsync
extern "C" {
CUresult cuGetProcAddress(const char* name, void** function, int version, cuuint64_t flags) {
  if (CUresult error = cuGetProcAddress_v2(name, function, version, flags, nullptr)) return error;
  return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}
CUresult cuMemcpyBatchAsync(CUdeviceptr* to, CUdeviceptr* from, size_t* sizes, size_t count,
                            CUmemcpyAttributes* attributes, size_t* first_indices,
                            size_t attribute_count, size_t* /*failed_index*/, CUstream stream) {
  return cuMemcpyBatchAsync_v2(to, from, sizes, count, attributes, first_indices, attribute_count,
                               stream);
}
CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) { return cuDeviceGetUuid_v2(uuid, device); }
CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return cuEventElapsedTime_v2(milliseconds, start, end);
}
}
