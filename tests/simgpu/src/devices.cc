// Devices, primary contexts, the context log, and the broken and exclusive modes.
#include <execinfo.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <utility>
#include <vector>

#include "sim.h"

namespace simgpu {
namespace {

constexpr int kMaxDevices = 64;
constexpr int kMaxDepth = 64;
CUctx_st devices[kMaxDevices];
int visible_count = 0;
std::atomic<bool> has_initialized, is_forked_child;
thread_local CUcontext stack[kMaxDepth];  // No destructor: exit handlers call CUDA.
thread_local int depth = 0;

std::string get_env(const char* name, const char* fallback = "") {
  return getenv(name) ? getenv(name) : fallback;
}

// Exits the process, so that a test cannot pass with an invalid setting.
[[noreturn]] void exit_with_error(const std::string& message) {
  fprintf(stderr, "simgpu: %s\n", message.c_str());
  _exit(70);
}

bool parse_flag(const std::string& name) {
  const std::string value = get_env(name.c_str());
  if (!value.empty() && value != "0" && value != "1")
    exit_with_error(name + " takes 0 or 1, not '" + value + "'");
  return value == "1";
}

std::vector<std::string> split_list(const std::string& list) {
  std::vector<std::string> items;
  for (size_t start = 0; start < list.size(); start += items.back().size() + 1)
    items.push_back(list.substr(start, list.find(',', start) - start));
  return items;
}

int parse_index(const std::string& text) {
  char* end = nullptr;
  const long value = strtol(text.c_str(), &end, 10);
  return text.empty() || *end || value < 0 || value > kMaxDevices ? -1 : value;
}

// As in CUDA, the list ends at its first invalid entry, and a duplicate entry hides all devices.
std::vector<int> list_visible_devices() {
  std::vector<int> visible;
  if (!getenv("CUDA_VISIBLE_DEVICES")) {
    for (int i = 0; i < get_physical_count(); ++i) visible.push_back(i);
  }
  for (const std::string& item : split_list(get_env("CUDA_VISIBLE_DEVICES"))) {
    int index = parse_index(item), matches = 0;
    for (int i = 0; i < get_physical_count(); ++i)
      if (item.starts_with("GPU-") && format_uuid(i).starts_with(item))
        index = ++matches == 1 ? i : -1;
    if (index < 0 || index >= get_physical_count()) break;
    if (std::ranges::count(visible, index)) return {};
    visible.push_back(index);
  }
  return visible;
}

CUcontext get_device(int ordinal) {
  require(ordinal >= 0 && ordinal < visible_count, CUDA_ERROR_INVALID_DEVICE);
  return &devices[ordinal];
}

CUcontext validate_context(CUcontext context) {
  require(context >= devices && context < devices + visible_count, CUDA_ERROR_INVALID_CONTEXT);
  return context;
}

int open_or_exit(const std::string& path) {
  const int fd = open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
  if (fd < 0) exit_with_error("cannot open " + path + ": " + strerror(errno));
  return fd;
}

void create_context(CUcontext context) {
  if (parse_flag("SIMGPU_TRACE")) {
    void* frames[24];
    fprintf(stderr, "simgpu: process %d opens GPU %d from:\n", getpid(), context->physical);
    backtrace_symbols_fd(frames, backtrace(frames, std::size(frames)), STDERR_FILENO);
  }
  for (const std::string& item : split_list(get_env("SIMGPU_BROKEN"))) {
    if (parse_index(item) < 0)
      exit_with_error("SIMGPU_BROKEN takes device indices such as 0,2, not '" + item + "'");
    require(parse_index(item) != context->physical, CUDA_ERROR_ECC_UNCORRECTABLE);
  }
  if (parse_flag("SIMGPU_EXCLUSIVE")) {
    const int fd = open_or_exit(get_env("SIMGPU_LOCK_DIR", "/tmp") + "/simgpu-" +
                                std::to_string(context->physical) + ".lock");
    if (flock(fd, LOCK_EX | LOCK_NB) != 0) {
      close(fd);
      throw CUDA_ERROR_DEVICE_UNAVAILABLE;
    }
    context->lock_fd = fd;
  }
  if (const std::string log_path = get_env("SIMGPU_CONTEXT_LOG"); !log_path.empty()) {
    const int fd = open_or_exit(log_path);
    if (dprintf(fd, "%d %d\n", getpid(), context->physical) < 0)
      exit_with_error("cannot write to " + log_path);
    close(fd);
  }
}

CUcontext retain_context(CUcontext context) {
  if (context->references == 0) create_context(context);
  ++context->references;
  return context;
}

void release_context(CUcontext context) {
  require(context->references > 0, CUDA_ERROR_INVALID_CONTEXT);
  if (context->references == 1) finish_streams(context);
  if (--context->references > 0) return;
  destroy_streams(context);
  free_memory(context);
  if (context->lock_fd >= 0) close(context->lock_fd);
  *context = {.ordinal = context->ordinal, .physical = context->physical};
}

void set_current_context(CUcontext context) {
  if (depth > 0) --depth;
  if (context) stack[depth++] = context;
}

void reset_after_fork() {
  is_forked_child = true;
  for (CUctx_st& context : devices)
    if (context.lock_fd >= 0) close(std::exchange(context.lock_fd, -1));
}

// Approximates an A100. Other attributes are 0, which for a capability means "unsupported".
int get_attribute(CUcontext context, CUdevice_attribute attribute) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_MODE:
      return parse_flag("SIMGPU_EXCLUSIVE") ? CU_COMPUTEMODE_EXCLUSIVE_PROCESS
                                            : CU_COMPUTEMODE_DEFAULT;
    case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID:
      return context->physical + 1;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return 8;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return 108;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR:
      return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z:
      return 64;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y:
      return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR:
      return 2048;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_PITCH:
      return INT32_MAX;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z:
      return 65535;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK:
      return 48 << 10;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
      return 163 << 10;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR:
      return 65536;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE:
      return 40 << 20;
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
    case CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT:
    case CU_DEVICE_ATTRIBUTE_CONCURRENT_KERNELS:
    case CU_DEVICE_ATTRIBUTE_STREAM_PRIORITIES_SUPPORTED:
      return 1;
    default:
      return 0;
  }
}

}  // namespace

bool is_initialized() { return has_initialized && !is_forked_child; }

int get_physical_count() {
  const int count = parse_index(get_env("SIMGPU_DEVICES", "4"));
  if (count < 0)
    exit_with_error("SIMGPU_DEVICES takes a number from 0 to 64, not '" +
                    get_env("SIMGPU_DEVICES") + "'");
  return count;
}

// The bytes of a UUID are all 0x10 + the physical index.
std::string format_uuid(int physical) {
  std::string text = "GPU";
  char byte[9];
  snprintf(byte, sizeof byte, "%02x", 0x10 + physical);
  for (int i = 0; i < 16; ++i)
    text += (i == 0 || (i >= 4 && i <= 10 && i % 2 == 0) ? "-" : "") + std::string(byte);
  return text;
}

CUcontext get_current_context() {
  require(depth > 0, CUDA_ERROR_INVALID_CONTEXT);
  require(stack[depth - 1]->references > 0, CUDA_ERROR_CONTEXT_IS_DESTROYED);
  return stack[depth - 1];
}

CUresult bind_runtime_context(const int* ordinal) {
  return run_api_call([&] {
    CUcontext context = ordinal     ? get_device(*ordinal)
                        : depth > 0 ? stack[depth - 1]
                                    : get_device(0);
    if (!context->held_by_runtime) retain_context(context)->held_by_runtime = true;
    set_current_context(context);
  });
}

}  // namespace simgpu

using namespace simgpu;

CUresult cuInit(unsigned flags) {
  if (is_forked_child) return CUDA_ERROR_NOT_INITIALIZED;
  if (flags != 0) return CUDA_ERROR_INVALID_VALUE;
  static const bool has_devices = [] {
    for (int physical : list_visible_devices()) {
      devices[visible_count] = {.ordinal = visible_count, .physical = physical};
      ++visible_count;
    }
    pthread_atfork(nullptr, nullptr, reset_after_fork);
    return has_initialized = visible_count > 0;
  }();
  return has_devices ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDeviceGetCount(int* count) {
  return run_api_call([&] { dereference(count) = visible_count; });
}
CUresult cuDeviceGet(CUdevice* result, int ordinal) {
  return run_api_call([&] { dereference(result) = get_device(ordinal)->ordinal; });
}
CUresult cuDeviceGetName(char* name, int size, CUdevice ordinal) {
  return run_api_call([&] {
    get_device(ordinal);
    snprintf(&dereference(name), size, "%s", kDeviceName);
  });
}
CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice ordinal) {
  return run_api_call(
      [&] { memset(&dereference(uuid), 0x10 + get_device(ordinal)->physical, sizeof *uuid); });
}
CUresult cuDeviceTotalMem(size_t* bytes, CUdevice ordinal) {
  return run_api_call([&] {
    get_device(ordinal);
    dereference(bytes) = kDeviceBytes;
  });
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice ordinal) {
  return run_api_call([&] { dereference(value) = get_attribute(get_device(ordinal), attribute); });
}
CUresult cuDeviceGetPCIBusId(char* id, int size, CUdevice ordinal) {
  return run_api_call([&] {
    snprintf(&dereference(id), size, "0000:%02X:00.0", get_device(ordinal)->physical + 1);
  });
}
CUresult cuDeviceCanAccessPeer(int* can_access, CUdevice ordinal, CUdevice peer) {
  return run_api_call([&] {
    get_device(ordinal);
    get_device(peer);
    dereference(can_access) = 0;
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice ordinal) {
  return run_api_call([&] {
    dereference(context);
    *context = retain_context(get_device(ordinal));
  });
}
CUresult cuDevicePrimaryCtxRelease(CUdevice ordinal) {
  return run_api_call([&] { release_context(get_device(ordinal)); });
}
CUresult cuDevicePrimaryCtxGetState(CUdevice ordinal, unsigned* flags, int* active) {
  return run_api_call([&] {
    dereference(flags) = 0;
    dereference(active) = get_device(ordinal)->references > 0;
  });
}
CUresult cuCtxGetCurrent(CUcontext* context) {
  return run_api_call([&] { dereference(context) = depth > 0 ? stack[depth - 1] : nullptr; });
}
CUresult cuCtxSetCurrent(CUcontext context) {
  return run_api_call([&] { set_current_context(context ? validate_context(context) : nullptr); });
}
CUresult cuCtxPushCurrent(CUcontext context) {
  return run_api_call([&] {
    require(depth < kMaxDepth);
    validate_context(context);
    stack[depth++] = context;
  });
}
CUresult cuCtxPopCurrent(CUcontext* context) {
  return run_api_call([&] {
    require(depth > 0, CUDA_ERROR_INVALID_CONTEXT);
    --depth;
    if (context) *context = stack[depth];
  });
}
CUresult cuCtxGetDevice_v2(CUdevice* ordinal, CUcontext context) {
  return run_api_call([&] {
    dereference(ordinal) = (context ? validate_context(context) : get_current_context())->ordinal;
  });
}
CUresult cuCtxSynchronize_v2(CUcontext context) {
  return run_api_call(
      [&] { finish_streams(context ? validate_context(context) : get_current_context()); });
}
CUresult cuCtxGetDevice(CUdevice* ordinal) { return cuCtxGetDevice_v2(ordinal, nullptr); }
CUresult cuCtxSynchronize() { return cuCtxSynchronize_v2(nullptr); }
