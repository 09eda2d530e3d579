// The subset of NVML that PyTorch uses. Like real NVML, it ignores CUDA_VISIBLE_DEVICES.
#include <cstdio>

#include "sim.h"

namespace {
constexpr int kSuccess = 0, kInvalidArgument = 2, kNotSupported = 3;
using Handle = intptr_t;  // The physical index plus one, which is also the PCI bus.

int get_handle(unsigned index, Handle* handle) {
  if (index >= static_cast<unsigned>(simgpu::get_physical_count())) return kInvalidArgument;
  *handle = index + 1;
  return kSuccess;
}
}  // namespace

extern "C" {
int nvmlInit() { return kSuccess; }
int nvmlInit_v2() { return kSuccess; }
int nvmlInitWithFlags(unsigned) { return kSuccess; }
int nvmlShutdown() { return kSuccess; }
const char* nvmlErrorString(int code) {
  return code == kSuccess        ? "Success"
         : code == kNotSupported ? "Not Supported"
                                 : "Invalid Argument";
}
int nvmlSystemGetCudaDriverVersion_v2(int* version) {
  *version = CUDA_VERSION;
  return kSuccess;
}
int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = simgpu::get_physical_count();
  return kSuccess;
}
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle* handle) {
  return get_handle(index, handle);
}
int nvmlDeviceGetHandleByPciBusId_v2(const char* id, Handle* handle) {
  unsigned bus = 0;
  // NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion): get_handle() validates it.
  return sscanf(id, "%*x:%x", &bus) == 1 ? get_handle(bus - 1, handle) : kInvalidArgument;
}
int nvmlDeviceGetUUID(Handle handle, char* text, unsigned size) {
  snprintf(text, size, "%s", simgpu::format_uuid(handle - 1).c_str());
  return kSuccess;
}
int nvmlDeviceGetComputeRunningProcesses(Handle, unsigned* count, void*) {
  *count = 0;
  return kSuccess;
}
int nvmlDeviceGetNvLinkRemoteDeviceType() { return kNotSupported; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kNotSupported; }
int nvmlDeviceGetGpuFabricInfoV() { return kNotSupported; }
}
