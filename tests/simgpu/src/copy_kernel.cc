// The one simulated kernel. python/simgpu_copy.py substitutes it for PyTorch's.
#include <cstring>
#include <span>
#include <vector>

#include "sim.h"

namespace {

/// Strides are in bytes.
struct Dimension {
  size_t extent;
  size_t destination_stride;
  size_t source_stride;
};

void copy_elements(char* destination, const char* source, std::span<const Dimension> dimensions,
                   size_t element_size) {
  if (dimensions.empty()) {
    std::memmove(destination, source, element_size);
    return;
  }
  const auto [extent, destination_stride, source_stride] = dimensions.front();
  for (size_t i = 0; i < extent; ++i) {
    copy_elements(destination + i * destination_stride, source + i * source_stride,
                  dimensions.subspan(1), element_size);
  }
}

}  // namespace

/// Queues a copy between two non-empty strided tensors in device memory.
extern "C" CUresult simgpuCopyStrided(CUdeviceptr destination, CUdeviceptr source,
                                      const Dimension* dimensions, size_t dimension_count,
                                      size_t element_size, CUstream stream) {
  return simgpu::run_api_call([&] {
    const std::vector<Dimension> copied(dimensions, dimensions + dimension_count);
    size_t destination_bytes = element_size;
    size_t source_bytes = element_size;
    for (const auto& [extent, destination_stride, source_stride] : copied) {
      destination_bytes += (extent - 1) * destination_stride;
      source_bytes += (extent - 1) * source_stride;
    }
    char* to = simgpu::resolve_device_range(destination, destination_bytes);
    const char* from = simgpu::resolve_device_range(source, source_bytes);
    simgpu::submit(stream, [=] { copy_elements(to, from, copied, element_size); }, false);
  });
}
