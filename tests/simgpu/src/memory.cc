// Device and pinned memory, copies and memset.
#include <sys/mman.h>

#include <cstring>
#include <map>

#include "sim.h"

namespace simgpu {
namespace {

enum class Kind { kDevice, kPinned, kRegistered };

struct Block {
  Kind kind;
  CUcontext context;
  CUdeviceptr address;  // For device memory, a PROT_NONE range.
  size_t size;
  char* bytes;  // The backing host memory.
};

auto& blocks = *new std::map<CUdeviceptr, Block>;  // Leaked: CUDA is called from exit handlers.

CUdeviceptr to_address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }
char* to_pointer(CUdeviceptr address) { return reinterpret_cast<char*>(address); }

const Block* find_block(CUdeviceptr address) {
  auto next = blocks.upper_bound(address);
  if (next == blocks.begin()) return nullptr;
  const Block& block = (--next)->second;
  return address - block.address < block.size ? &block : nullptr;
}

char* map_pages(size_t size, int protection) {
  void* pages = mmap(nullptr, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(pages != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  return static_cast<char*>(pages);
}

CUdeviceptr allocate_block(Kind kind, size_t size) {
  CUcontext context = get_current_context();
  const bool on_device = kind == Kind::kDevice;
  require(size > 0);
  check_capture_safety();
  require(!on_device || size <= kDeviceBytes - context->bytes_used, CUDA_ERROR_OUT_OF_MEMORY);
  char* bytes = map_pages(size, PROT_READ | PROT_WRITE);
  const CUdeviceptr address = to_address(on_device ? map_pages(size, PROT_NONE) : bytes);
  if (on_device) context->bytes_used += size;
  blocks[address] = {kind, context, address, size, bytes};
  return address;
}

void release_block(Block block) {
  blocks.erase(block.address);
  if (block.kind != Kind::kRegistered) munmap(block.bytes, block.size);
  if (block.kind != Kind::kDevice) return;
  munmap(to_pointer(block.address), block.size);
  block.context->bytes_used -= block.size;
}

void free_block(Kind kind, CUdeviceptr address, CUresult error = CUDA_ERROR_INVALID_VALUE) {
  if (!address && kind != Kind::kRegistered) return;
  finish_streams(nullptr);  // A stream of any device may still refer to the block.
  require(blocks.contains(address) && blocks[address].kind == kind, error);
  release_block(blocks[address]);
}

/// The source or the destination of a copy. With `must_be_allocated`, it must lie in a `Block`.
struct CopyOperand {
  CUdeviceptr address;
  bool must_be_allocated;
  size_t pitch = 0;

  char* resolve_bytes(size_t width, size_t height) const {
    const Block* block = find_block(address);
    require(address && (block || !must_be_allocated) && (height == 1 || width <= pitch));
    if (!block) return to_pointer(address);
    const size_t offset = address - block->address;
    require(static_cast<unsigned __int128>(pitch) * (height - 1) + width <= block->size - offset);
    return block->bytes + offset;
  }
};

CopyOperand make_host_operand(const void* pointer) { return {to_address(pointer), false}; }
CopyOperand make_device_operand(CUdeviceptr address) { return {address, true}; }
CopyOperand make_unified_operand(CUdeviceptr address) { return {address, false}; }

// Blocks if an operand is pageable, or if the call is synchronous and has a host operand.
void submit_copy(CopyOperand to, CopyOperand from, size_t width, size_t height, CUstream stream,
                 bool async) {
  if (width == 0 || height == 0) return;
  char* target = to.resolve_bytes(width, height);
  const char* source = from.resolve_bytes(width, height);
  const Block* to_block = find_block(to.address);
  const Block* from_block = find_block(from.address);
  const bool wait =
      !to_block || !from_block ||
      (!async && (to_block->kind != Kind::kDevice || from_block->kind != Kind::kDevice));
  submit(
      stream,
      [=] {
        for (size_t row = 0; row < height; ++row)
          memmove(target + row * to.pitch, source + row * from.pitch, width);
      },
      wait);
}

void copy_memory(CopyOperand to, CopyOperand from, size_t width, size_t height, CUstream stream,
                 bool async) {
  count_call("copy");
  submit_copy(to, from, width, height, stream, async);
}

void copy_2d(const CUDA_MEMCPY2D& parameters, CUstream stream, bool async) {
  auto make_operand = [](CUmemorytype type, const void* on_host, CUdeviceptr on_device, size_t x,
                         size_t y, size_t pitch) {
    require(type == CU_MEMORYTYPE_HOST || type == CU_MEMORYTYPE_DEVICE ||
            type == CU_MEMORYTYPE_UNIFIED);
    return CopyOperand{
        (type == CU_MEMORYTYPE_HOST ? to_address(on_host) : on_device) + y * pitch + x,
        type == CU_MEMORYTYPE_DEVICE, pitch};
  };
  copy_memory(make_operand(parameters.dstMemoryType, parameters.dstHost, parameters.dstDevice,
                           parameters.dstXInBytes, parameters.dstY, parameters.dstPitch),
              make_operand(parameters.srcMemoryType, parameters.srcHost, parameters.srcDevice,
                           parameters.srcXInBytes, parameters.srcY, parameters.srcPitch),
              parameters.WidthInBytes, parameters.Height, stream, async);
}

template <class T>
void fill_memory(CUdeviceptr address, T value, size_t count, CUstream stream) {
  if (count == 0) return;
  require(address % sizeof(T) == 0);
  T* target =
      reinterpret_cast<T*>(CopyOperand{address, true, sizeof(T)}.resolve_bytes(sizeof(T), count));
  submit(stream, [=] { std::fill_n(target, count, value); }, false);
}

// Writes `attribute` to `data`. For unregistered memory, writes the default of
// cuPointerGetAttributes.
void get_pointer_attribute(CUdeviceptr address, CUpointer_attribute attribute, void* data) {
  const Block* block = find_block(address);
  const bool on_device = block && block->kind == Kind::kDevice;
  auto set_result = [&](auto value) { dereference(static_cast<decltype(value)*>(data)) = value; };
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
      return set_result(block ? block->context : nullptr);
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      return set_result(!block ? 0 : on_device ? +CU_MEMORYTYPE_DEVICE : +CU_MEMORYTYPE_HOST);
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
      return set_result(block ? address : 0);
    case CU_POINTER_ATTRIBUTE_HOST_POINTER:
      return set_result(on_device ? 0 : address);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      return set_result(block ? block->context->ordinal : CU_DEVICE_INVALID);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
      return set_result(block ? block->address : 0);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
      return set_result(block ? block->size : 0);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
      return set_result(0);
    default:
      throw report_unsupported("this pointer attribute");
  }
}

}  // namespace

char* resolve_device_range(CUdeviceptr address, size_t size) {
  return make_device_operand(address).resolve_bytes(size, 1);
}

void free_memory(CUcontext context) {
  finish_streams(nullptr);
  for (const auto& [address, block] : std::map(blocks))
    if (block.context == context) release_block(block);
}

}  // namespace simgpu

using namespace simgpu;

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  return run_api_call([&] { dereference(address) = allocate_block(Kind::kDevice, size); });
}
CUresult cuMemFree(CUdeviceptr address) {
  return run_api_call([&] { free_block(Kind::kDevice, address); });
}
CUresult cuMemHostAlloc(void** pointer, size_t size, unsigned) {
  return run_api_call([&] {
    get_current_context();
    dereference(pointer) = size ? to_pointer(allocate_block(Kind::kPinned, size)) : nullptr;
  });
}
CUresult cuMemAllocHost(void** pointer, size_t size) { return cuMemHostAlloc(pointer, size, 0); }
CUresult cuMemFreeHost(void* pointer) {
  return run_api_call([&] { free_block(Kind::kPinned, to_address(pointer)); });
}
CUresult cuMemHostRegister(void* pointer, size_t size, unsigned) {
  return run_api_call([&] {
    const CUdeviceptr address = to_address(pointer);
    require(address && size);
    require(!is_flag_set("SIMGPU_FAIL_PINNING"), CUDA_ERROR_OUT_OF_MEMORY);
    check_capture_safety();
    require(
        !find_block(address) && blocks.lower_bound(address) == blocks.lower_bound(address + size),
        CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    blocks[address] = {Kind::kRegistered, get_current_context(), address, size,
                       to_pointer(address)};
  });
}
CUresult cuMemHostUnregister(void* pointer) {
  return run_api_call([&] {
    free_block(Kind::kRegistered, to_address(pointer), CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
  });
}
CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* pointer, unsigned) {
  return run_api_call([&] {
    require(find_block(to_address(pointer)));
    dereference(address) = to_address(pointer);
  });
}
CUresult cuMemGetInfo(size_t* free, size_t* total) {
  return run_api_call([&] {
    dereference(free) = kDeviceBytes - get_current_context()->bytes_used;
    dereference(total) = kDeviceBytes;
  });
}
CUresult cuMemGetAddressRange(CUdeviceptr* base, size_t* size, CUdeviceptr address) {
  return run_api_call([&] {
    require(find_block(address), CUDA_ERROR_NOT_FOUND);
    if (base) *base = find_block(address)->address;
    if (size) *size = find_block(address)->size;
  });
}
CUresult cuPointerGetAttribute(void* data, CUpointer_attribute attribute, CUdeviceptr address) {
  return run_api_call([&] {
    require(find_block(address));
    get_pointer_attribute(address, attribute, data);
  });
}
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attribute, void** data,
                                CUdeviceptr address) {
  return run_api_call([&] {
    require(attribute && data);
    for (unsigned i = 0; i < count; ++i) get_pointer_attribute(address, attribute[i], data[i]);
  });
}

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t size) {
  return run_api_call([&] {
    copy_memory(make_unified_operand(to), make_unified_operand(from), size, 1, nullptr, false);
  });
}
CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t size) {
  return run_api_call([&] {
    copy_memory(make_device_operand(to), make_host_operand(from), size, 1, nullptr, false);
  });
}
CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t size) {
  return run_api_call([&] {
    copy_memory(make_host_operand(to), make_device_operand(from), size, 1, nullptr, false);
  });
}
CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t size) {
  return run_api_call([&] {
    copy_memory(make_device_operand(to), make_device_operand(from), size, 1, nullptr, false);
  });
}
CUresult cuMemcpy2D(const CUDA_MEMCPY2D* parameters) {
  return run_api_call([&] { copy_2d(dereference(parameters), nullptr, false); });
}
CUresult cuMemcpy2DUnaligned(const CUDA_MEMCPY2D* parameters) { return cuMemcpy2D(parameters); }
CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return run_api_call([&] {
    copy_memory(make_unified_operand(to), make_unified_operand(from), size, 1, stream, true);
  });
}
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream stream) {
  return run_api_call([&] {
    copy_memory(make_device_operand(to), make_host_operand(from), size, 1, stream, true);
  });
}
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream stream) {
  return run_api_call([&] {
    copy_memory(make_host_operand(to), make_device_operand(from), size, 1, stream, true);
  });
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return run_api_call([&] {
    copy_memory(make_device_operand(to), make_device_operand(from), size, 1, stream, true);
  });
}
CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* parameters, CUstream stream) {
  return run_api_call([&] { copy_2d(dereference(parameters), stream, true); });
}
// CUDA does not order the copies of a batch, so they run in reverse here.
CUresult cuMemcpyBatchAsync(CUdeviceptr* to, CUdeviceptr* from, size_t* sizes, size_t count,
                            CUmemcpyAttributes* attributes, size_t* first_indices,
                            size_t attribute_count, CUstream stream) {
  return run_api_call([&] {
    require(stream && stream != CU_STREAM_LEGACY && attribute_count > 0 &&
            dereference(first_indices) == 0);
    require(dereference(attributes).srcAccessOrder == CU_MEMCPY_SRC_ACCESS_ORDER_STREAM);
    count_call("copy");
    for (size_t i = count; i-- > 0;) {
      submit_copy(make_unified_operand(to[i]), make_unified_operand(from[i]), sizes[i], 1, stream,
                  true);
    }
  });
}
CUresult cuMemsetD8(CUdeviceptr to, unsigned char value, size_t size) {
  return run_api_call([&] { fill_memory(to, value, size, nullptr); });
}
CUresult cuMemsetD32(CUdeviceptr to, unsigned value, size_t size) {
  return run_api_call([&] { fill_memory(to, value, size, nullptr); });
}
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t size, CUstream stream) {
  return run_api_call([&] { fill_memory(to, value, size, stream); });
}
CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t size, CUstream stream) {
  return run_api_call([&] { fill_memory(to, value, size, stream); });
}
