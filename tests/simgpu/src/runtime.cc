// The runtime API of CUDA 12 and 13, on top of the driver API. Each entry point uses
// NO_CONTEXT or IN_CONTEXT. Those that use IN_CONTEXT create a context implicitly.
#include <cuda_runtime_api.h>

#include <cstring>
#include <utility>

#include "sim.h"

namespace {

thread_local cudaError_t last_error = cudaSuccess;

// Sets the thread's last error. `result` is a CUresult, but Clang types `a ?: b` below as int.
cudaError_t record_error(int result) {
  if (result != CUDA_SUCCESS && result != CUDA_ERROR_NOT_READY)
    last_error = static_cast<cudaError_t>(result);
  return static_cast<cudaError_t>(result);
}

// `a ?: b` is the first error: it makes call `b` only if call `a` succeeded.
#define NO_CONTEXT(call) record_error(cuInit(0) ?: (call))
#define IN_CONTEXT(call) record_error(cuInit(0) ?: simgpu::bind_runtime_context() ?: (call))

// The default stream belongs to the current device, so using it creates that device's context.
CUresult bind_if_default(cudaStream_t stream) {
  return stream && stream != cudaStreamLegacy && stream != cudaStreamPerThread
             ? CUDA_SUCCESS
             : simgpu::bind_runtime_context();
}
CUdeviceptr to_address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }
CUresult launch_kernel(cudaStream_t stream) {
  return cuLaunchKernel(nullptr, 1, 1, 1, 1, 1, 1, 0, stream, nullptr, nullptr);
}

template <class T>
CUresult set_result(T* result, std::type_identity_t<T> value) {
  return result ? (*result = value, CUDA_SUCCESS) : CUDA_ERROR_INVALID_VALUE;
}

CUresult get_current_device(int* device) {
  CUcontext context = nullptr;
  if (CUresult error = cuCtxGetCurrent(&context)) return error;
  return set_result(device, context ? context->ordinal : 0);
}

CUresult copy_memory(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width,
                     size_t height, cudaMemcpyKind kind, const cudaStream_t* stream) {
  auto type = [&](cudaMemcpyKind device_side_kind) {
    return kind == device_side_kind || kind == cudaMemcpyDeviceToDevice ? CU_MEMORYTYPE_DEVICE
                                                                        : CU_MEMORYTYPE_UNIFIED;
  };
  const CUDA_MEMCPY2D c{.srcMemoryType = type(cudaMemcpyDeviceToHost),
                        .srcDevice = to_address(from),
                        .srcPitch = from_pitch,
                        .dstMemoryType = type(cudaMemcpyHostToDevice),
                        .dstDevice = to_address(to),
                        .dstPitch = to_pitch,
                        .WidthInBytes = width,
                        .Height = height};
  return stream ? cuMemcpy2DAsync(&c, *stream) : cuMemcpy2D(&c);
}

// A peer copy needs a context on both devices.
int create_peer_contexts(int to_device, int from_device) {
  int current = 0;
  int result = get_current_device(&current);
  for (const int device : {to_device, from_device}) {
    result = result ?: simgpu::bind_runtime_context(&device);
  }
  return simgpu::bind_runtime_context(&current) ?: result;
}

CUresult get_pointer_attributes(cudaPointerAttributes* attributes, const void* pointer) {
  if (!attributes) return CUDA_ERROR_INVALID_VALUE;
  CUpointer_attribute kinds[] = {
      CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
      CU_POINTER_ATTRIBUTE_DEVICE_POINTER, CU_POINTER_ATTRIBUTE_HOST_POINTER};
  void* data[] = {&attributes->type, &attributes->device, &attributes->devicePointer,
                  &attributes->hostPointer};  // CUDA 12's struct ends here.
  return cuPointerGetAttributes(4, kinds, data, to_address(pointer));
}

CUresult get_function_attributes(cudaFuncAttributes* attributes) {
  if (!attributes) return CUDA_ERROR_INVALID_VALUE;
  memset(attributes, 0,
         offsetof(cudaFuncAttributes, preferredShmemCarveout));  // Common to all versions.
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  attributes->ptxVersion = attributes->binaryVersion = 80;
  attributes->maxDynamicSharedSizeBytes = 48 << 10;
  return CUDA_SUCCESS;
}

// cudaDeviceProp as CUDA 12 lays it out.
struct DeviceProp12 {
  char name[256];
  CUuuid uuid;
  int unused0[3];
  size_t totalGlobalMem, sharedMemPerBlock;
  int regsPerBlock, warpSize;
  size_t memPitch;
  int maxThreadsPerBlock, maxThreadsDim[3], maxGridSize[3], unused1[3], major, minor, unused2[5],
      multiProcessorCount;
  int unused3[48], pciBusID, unused4[4], unifiedAddressing, unused5[2], l2CacheSize, unused6,
      maxThreadsPerMultiProcessor, unused7[3];
  size_t sharedMemPerMultiprocessor;
  int regsPerMultiprocessor, unused8[11];
  size_t sharedMemPerBlockOptin;
  int unused9[2], maxBlocksPerMultiProcessor, unused10[79];
};
static_assert(sizeof(DeviceProp12) == 1032);

CUresult get_properties(auto* properties, int device) {
  if (CUresult error = set_result(properties, {})) return error;
  if (CUresult error = cuDeviceGetUuid(&properties->uuid, device)) return error;
  cuDeviceGetName(properties->name, sizeof properties->name, device);
  auto get_attribute = [&](int attribute) {
    int value = 0;
    cuDeviceGetAttribute(&value, static_cast<CUdevice_attribute>(attribute), device);
    return value;
  };
  properties->totalGlobalMem = simgpu::kDeviceBytes;
  properties->major = get_attribute(cudaDevAttrComputeCapabilityMajor);
  properties->pciBusID = get_attribute(cudaDevAttrPciBusId);
  properties->unifiedAddressing = get_attribute(cudaDevAttrUnifiedAddressing);
  properties->warpSize = get_attribute(cudaDevAttrWarpSize);
  properties->memPitch = get_attribute(cudaDevAttrMaxPitch);
  properties->l2CacheSize = get_attribute(cudaDevAttrL2CacheSize);
  properties->multiProcessorCount = get_attribute(cudaDevAttrMultiProcessorCount);
  properties->maxThreadsPerBlock = get_attribute(cudaDevAttrMaxThreadsPerBlock);
  properties->maxThreadsPerMultiProcessor = get_attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  properties->maxBlocksPerMultiProcessor = get_attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  properties->regsPerBlock = properties->regsPerMultiprocessor =
      get_attribute(cudaDevAttrMaxRegistersPerBlock);
  properties->sharedMemPerBlock = get_attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  properties->sharedMemPerBlockOptin = properties->sharedMemPerMultiprocessor =
      get_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  for (int i = 0; i < 3; ++i) {
    properties->maxThreadsDim[i] = get_attribute(cudaDevAttrMaxBlockDimX + i);
    properties->maxGridSize[i] = get_attribute(cudaDevAttrMaxGridDimX + i);
  }
  return CUDA_SUCCESS;
}

thread_local cudaStream_t configured_stream;  // From the last <<<...>>> launch configuration.

}  // namespace

cudaError_t report_unsupported_in_runtime(const char* name) {
  return record_error(simgpu::report_unsupported(name));
}

extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaDriverGetVersion(int* version) { return record_error(cuDriverGetVersion(version)); }
cudaError_t cudaRuntimeGetVersion(int* version) {
  return record_error(cuDriverGetVersion(version));
}
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                             unsigned long long flags,
                                             cudaDriverEntryPointQueryResult* status) {
  return record_error(cuGetProcAddress(name, function, version, flags,
                                       reinterpret_cast<CUdriverProcAddressQueryResult*>(status)));
}
cudaError_t cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long flags,
                                    cudaDriverEntryPointQueryResult* status) {
  return cudaGetDriverEntryPointByVersion(name, function, 12000, flags, status);
}

cudaError_t cudaGetDeviceCount(int* count) {
  set_result(count, 0);
  return NO_CONTEXT(cuDeviceGetCount(count));
}
cudaError_t cudaGetDevice(int* device) { return NO_CONTEXT(get_current_device(device)); }
// Creates a context only on `device`.
cudaError_t cudaSetDevice(int device) { return NO_CONTEXT(simgpu::bind_runtime_context(&device)); }
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  return NO_CONTEXT(get_properties(properties, device));
}
cudaError_t cudaGetDeviceProperties_v2(void* properties, int device) {
  return NO_CONTEXT(get_properties(static_cast<DeviceProp12*>(properties), device));
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return NO_CONTEXT(
      cuDeviceGetAttribute(value, static_cast<CUdevice_attribute>(attribute), device));
}
cudaError_t cudaDeviceGetPCIBusId(char* id, int size, int device) {
  return NO_CONTEXT(cuDeviceGetPCIBusId(id, size, device));
}
cudaError_t cudaDeviceCanAccessPeer(int* can_access, int device, int peer) {
  return NO_CONTEXT(cuDeviceCanAccessPeer(can_access, device, peer));
}
cudaError_t cudaDeviceSynchronize() { return IN_CONTEXT(cuCtxSynchronize()); }
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return IN_CONTEXT(cuCtxGetStreamPriorityRange(least, greatest));
}

cudaError_t cudaMalloc(void** pointer, size_t size) {
  return IN_CONTEXT(size ? cuMemAlloc(reinterpret_cast<CUdeviceptr*>(pointer), size)
                         : set_result(pointer, nullptr));
}
cudaError_t cudaFree(void* pointer) { return IN_CONTEXT(cuMemFree(to_address(pointer))); }
cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned flags) {
  return IN_CONTEXT(cuMemHostAlloc(pointer, size, flags));
}
cudaError_t cudaMallocHost(void** pointer, size_t size) {
  return IN_CONTEXT(cuMemAllocHost(pointer, size));
}
cudaError_t cudaFreeHost(void* pointer) { return IN_CONTEXT(cuMemFreeHost(pointer)); }
cudaError_t cudaHostRegister(void* pointer, size_t size, unsigned flags) {
  return IN_CONTEXT(cuMemHostRegister(pointer, size, flags));
}
cudaError_t cudaHostUnregister(void* pointer) { return IN_CONTEXT(cuMemHostUnregister(pointer)); }
cudaError_t cudaHostGetDevicePointer(void** result, void* pointer, unsigned flags) {
  return IN_CONTEXT(
      cuMemHostGetDevicePointer(reinterpret_cast<CUdeviceptr*>(result), pointer, flags));
}
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return IN_CONTEXT(cuMemGetInfo(free, total));
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  return IN_CONTEXT(get_pointer_attributes(attributes, pointer));
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  return IN_CONTEXT(copy_memory(to, size, from, size, size, 1, kind, nullptr));
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return IN_CONTEXT(copy_memory(to, size, from, size, size, 1, kind, &stream));
}
cudaError_t cudaMemcpy2D(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                         size_t width, size_t height, cudaMemcpyKind kind) {
  return IN_CONTEXT(copy_memory(to, to_pitch, from, from_pitch, width, height, kind, nullptr));
}
cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                              size_t width, size_t height, cudaMemcpyKind kind,
                              cudaStream_t stream) {
  return IN_CONTEXT(copy_memory(to, to_pitch, from, from_pitch, width, height, kind, &stream));
}
cudaError_t cudaMemcpyPeer(void* to, int to_device, const void* from, int from_device,
                           size_t size) {
  return IN_CONTEXT(create_peer_contexts(to_device, from_device)
                        ?: cuMemcpyDtoD(to_address(to), to_address(from), size));
}
cudaError_t cudaMemcpyPeerAsync(void* to, int to_device, const void* from, int from_device,
                                size_t size, cudaStream_t stream) {
  return IN_CONTEXT(create_peer_contexts(to_device, from_device)
                        ?: cuMemcpyDtoDAsync(to_address(to), to_address(from), size, stream));
}
cudaError_t cudaMemset(void* to, int value, size_t size) {
  return IN_CONTEXT(cuMemsetD8(to_address(to), value, size));
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  return IN_CONTEXT(cuMemsetD8Async(to_address(to), value, size, stream));
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return IN_CONTEXT(cuStreamCreate(stream, 0)); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return IN_CONTEXT(cuStreamCreate(stream, flags));
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  return IN_CONTEXT(cuStreamCreateWithPriority(stream, flags, priority));
}
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return NO_CONTEXT(cuStreamDestroy(stream)); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return NO_CONTEXT(bind_if_default(stream) ?: cuStreamSynchronize(stream));
}
cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return NO_CONTEXT(bind_if_default(stream) ?: cuStreamQuery(stream));
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return NO_CONTEXT(bind_if_default(stream) ?: cuStreamWaitEvent(stream, event, flags));
}
cudaError_t cudaStreamGetDevice(cudaStream_t stream, int* device) {
  return NO_CONTEXT(bind_if_default(stream) ?: cuStreamGetDevice(stream, device));
}
cudaError_t cudaStreamGetFlags(cudaStream_t stream, unsigned* flags) {
  return NO_CONTEXT(bind_if_default(stream) ?: cuStreamGetFlags(stream, flags));
}
cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  return NO_CONTEXT(bind_if_default(stream) ?: cuStreamGetPriority(stream, priority));
}
cudaError_t cudaStreamGetId(cudaStream_t stream, unsigned long long* id) {
  return NO_CONTEXT(bind_if_default(stream) ?: cuStreamGetId(stream, id));
}
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  return NO_CONTEXT(bind_if_default(stream) ?: cuLaunchHostFunc(stream, function, data));
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return NO_CONTEXT(bind_if_default(stream) ?: set_result(status, cudaStreamCaptureStatusNone));
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long*, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
}
cudaError_t cudaStreamGetCaptureInfo_v2(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamIsCapturing(stream, status);
}
cudaError_t cudaStreamGetCaptureInfo_v3(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamIsCapturing(stream, status);
}
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return record_error(
      cuThreadExchangeStreamCaptureMode(reinterpret_cast<CUstreamCaptureMode*>(mode)));
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return IN_CONTEXT(cuEventCreate(event, 0)); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return IN_CONTEXT(cuEventCreate(event, flags));
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return NO_CONTEXT(bind_if_default(stream) ?: cuEventRecord(event, stream));
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}
cudaError_t cudaEventQuery(cudaEvent_t event) { return NO_CONTEXT(cuEventQuery(event)); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return NO_CONTEXT(cuEventSynchronize(event));
}
cudaError_t cudaEventDestroy(cudaEvent_t event) { return NO_CONTEXT(cuEventDestroy(event)); }
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return NO_CONTEXT(cuEventElapsedTime(milliseconds, start, end));
}
cudaError_t cudaEventElapsedTime_v2(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return cudaEventElapsedTime(milliseconds, start, end);
}

// Kernels register and launch, and do nothing.
// NOLINTBEGIN(bugprone-reserved-identifier): nvcc emits calls to these names.
void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}
void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterFunction() {}
void __cudaRegisterVar() {}
void __cudaRegisterHostVar() {}
void __cudaRegisterManagedVar() {}
void __cudaRegisterUnifiedTable() {}
char __cudaInitModule() { return 1; }
unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t stream) {
  configured_stream = stream;
  return 0;
}
cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, cudaStream_t* stream) {
  return record_error(set_result(stream, configured_stream));
}
cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  return record_error(set_result(kernel, function));
}
cudaError_t __cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return IN_CONTEXT(launch_kernel(stream));
}
// NOLINTEND(bugprone-reserved-identifier)
cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return IN_CONTEXT(launch_kernel(stream));
}
cudaError_t cudaLaunchCooperativeKernel(const void*, dim3, dim3, void**, size_t,
                                        cudaStream_t stream) {
  return IN_CONTEXT(launch_kernel(stream));
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void*, void**) {
  return IN_CONTEXT(launch_kernel(config->stream));
}
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  return IN_CONTEXT(get_function_attributes(attributes));
}
cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) {
  return IN_CONTEXT(CUDA_SUCCESS);
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int, size_t) {
  return IN_CONTEXT(set_result(blocks, 2));
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  return IN_CONTEXT(set_result(blocks, 2));
}

}  // extern "C"
