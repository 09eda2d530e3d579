#include "device/cuda/cuda_driver.h"

#include <dlfcn.h>
#include <unistd.h>

#include <map>
#include <mutex>
#include <string>

#include "base/per_process.h"
#include "base/throw_error.h"

namespace ckpt::cuda {
namespace {

// The API version whose signatures Driver declares. Later versions change some signatures.
constexpr int kApiVersion = 12000;
constexpr int kBatchApiVersion = 12080;
constexpr Result kStubLibrary = 34;
constexpr Result kNoDevice = 100;

struct LoadedDriver {
  Driver calls{};
  std::string error_message;  // Empty if the driver is initialized.
  bool init_failed = false;
  pid_t pid = getpid();
};

std::string format_driver_error(const Driver& calls, Result result) {
  const char* text = nullptr;
  calls.cuGetErrorString(result, &text);
  return fmt::format("{} (CUDA error {})", text != nullptr ? text : "unknown error", result);
}

LoadedDriver load_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) return {.error_message = "there is no NVIDIA driver (libcuda.so.1)"};
  const auto get_address = reinterpret_cast<Result (*)(const char*, void**, int, uint64_t, int*)>(
      dlsym(library, "cuGetProcAddress_v2"));
  if (get_address == nullptr) return {.error_message = "the NVIDIA driver is older than CUDA 12"};

  LoadedDriver loaded;
  const auto bind = [&](const char* name, auto& call) {
    if (get_address(name, reinterpret_cast<void**>(&call), kApiVersion, 0, nullptr) != 0 ||
        call == nullptr) {
      loaded.error_message = fmt::format("the NVIDIA driver has no {}", name);
    }
  };
#define CKPT_BIND(name) bind(#name, loaded.calls.name)
  CKPT_BIND(cuInit);
  CKPT_BIND(cuGetErrorString);
  CKPT_BIND(cuDeviceGetCount);
  CKPT_BIND(cuDeviceGet);
  CKPT_BIND(cuDeviceGetName);
  CKPT_BIND(cuDeviceGetUuid);
  CKPT_BIND(cuDeviceGetPCIBusId);
  CKPT_BIND(cuDeviceGetAttribute);
  CKPT_BIND(cuDevicePrimaryCtxGetState);
  CKPT_BIND(cuDevicePrimaryCtxRetain);
  CKPT_BIND(cuCtxGetDevice);
  CKPT_BIND(cuCtxPushCurrent);
  CKPT_BIND(cuCtxPopCurrent);
  CKPT_BIND(cuMemGetInfo);
  CKPT_BIND(cuMemGetAddressRange);
  CKPT_BIND(cuMemAlloc);
  CKPT_BIND(cuMemHostRegister);
  CKPT_BIND(cuMemHostUnregister);
  CKPT_BIND(cuStreamCreate);
  CKPT_BIND(cuStreamIsCapturing);
  CKPT_BIND(cuThreadExchangeStreamCaptureMode);
  CKPT_BIND(cuStreamSynchronize);
  CKPT_BIND(cuEventCreate);
  CKPT_BIND(cuEventRecord);
  CKPT_BIND(cuEventQuery);
  CKPT_BIND(cuEventSynchronize);
  CKPT_BIND(cuEventDestroy);
  CKPT_BIND(cuMemcpyHtoDAsync);
  CKPT_BIND(cuMemcpyDtoHAsync);
  CKPT_BIND(cuMemcpyAsync);
  CKPT_BIND(cuMemcpy2DAsync);
#undef CKPT_BIND
  if (get_address("cuMemcpyBatchAsync", reinterpret_cast<void**>(&loaded.calls.cuMemcpyBatchAsync),
                  kBatchApiVersion, 0, nullptr) != 0) {
    loaded.calls.cuMemcpyBatchAsync = nullptr;
  }
  if (!loaded.error_message.empty()) return loaded;
  if (const Result result = loaded.calls.cuInit(0); result != 0) {
    loaded.error_message = format_driver_error(loaded.calls, result);
    loaded.init_failed = result != kStubLibrary && result != kNoDevice;
  }
  return loaded;
}

const LoadedDriver& get_loaded_driver() {
  static const LoadedDriver& instance =
      *new LoadedDriver(load_driver());  // Never freed: used from exit handlers.
  return instance;
}

bool is_driver_usable() {
  return get_loaded_driver().error_message.empty() && get_loaded_driver().pid == getpid();
}

// Retained for the life of the process, because the pinned buffer pool is registered with them.
struct PrimaryContexts {
  std::mutex mutex;
  std::map<Device, Handle> retained;
};

Handle get_primary_context(Device device) {
  auto& contexts = get_process_singleton<PrimaryContexts>();
  const std::lock_guard guard(contexts.mutex);
  Handle& context = contexts.retained[device];
  if (context != nullptr) return context;
  int handle = 0;
  unsigned flags = 0;
  int active = 0;
  check(get_driver().cuDeviceGet(&handle, device.index), "find", device);
  check(get_driver().cuDevicePrimaryCtxGetState(handle, &flags, &active), "query", device);
  if (active == 0) {
    throw_error(ErrorCode::kDevice,
                "a tensor has device {}, on which this process has no CUDA context.",
                device.name());
  }
  check(get_driver().cuDevicePrimaryCtxRetain(&context, handle), "use", device);
  return context;
}

}  // namespace

const Driver& get_driver() {
  if (!is_driver_usable()) {
    throw_error(ErrorCode::kDevice, "cannot use a GPU: {}.",
                get_loaded_driver().error_message.empty()
                    ? "this process was forked after CUDA started; use spawn"
                    : get_loaded_driver().error_message);
  }
  return get_loaded_driver().calls;
}

Status get_status() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) return Status::kNoDriver;
  const auto get_count = reinterpret_cast<Result (*)(int*)>(dlsym(library, "cuDeviceGetCount"));
  int count = 0;
  return get_count != nullptr && get_count(&count) == 0 ? Status::kStarted : Status::kNotStarted;
}

bool has_driver_init_failed() { return get_loaded_driver().init_failed; }

std::string format_error(Result result) { return format_driver_error(get_driver(), result); }

void check(Result result, std::string_view action, Device device) {
  if (result == 0) return;
  throw_error(ErrorCode::kDevice, "cannot {} {}: {}.", action, device.name(), format_error(result));
}

int get_device_count() {
  int count = 0;
  return is_driver_usable() && get_driver().cuDeviceGetCount(&count) == 0 ? count : 0;
}

std::optional<Device> get_current_device() {
  Device device;
  if (!is_driver_usable() || get_driver().cuCtxGetDevice(&device.index) != 0) return std::nullopt;
  return device;
}

ContextScope::ContextScope(Device device) {
  check(get_driver().cuCtxPushCurrent(get_primary_context(device)), "use", device);
  get_loaded_driver().calls.cuThreadExchangeStreamCaptureMode(&capture_mode_);
}

ContextScope::~ContextScope() {
  get_loaded_driver().calls.cuThreadExchangeStreamCaptureMode(&capture_mode_);
  Handle popped = nullptr;
  get_loaded_driver().calls.cuCtxPopCurrent(&popped);
}

}  // namespace ckpt::cuda
