// GPU services that the core takes from the adapter's tensor library, because it has no allocator
// and no kernels of its own.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "ckpt/tensor/view.h"
#include "device/cuda/cuda_streams.h"

namespace ckpt {

/// Statistics of a caching allocator on one GPU, in bytes.
struct AllocatorUsage {
  int64_t allocated = 0;
  int64_t reserved = 0;  ///< Allocated or cached.
  int64_t peak_reserved = 0;
  double max_fraction = 1;  ///< Of the GPU's memory, that the allocator may reserve.
  /// How often cached memory has been returned to the driver. Empty if the allocator does not count
  /// that, or lets one stream reuse the memory cached for another.
  std::optional<int64_t> release_count{};
};

/// Thread-safe. The core calls it with the GPU's context current.
class DeviceLibrary {
 public:
  virtual ~DeviceLibrary() = default;

  /// Allocates GPU memory for use on `stream`. The memory may be released while work that uses it
  /// is queued on that stream. Returns null if the GPU is out of memory.
  virtual std::shared_ptr<std::byte> allocate(int64_t size, const CudaStream& stream) = 0;

  /// Queues a copy between two views of the same shape and any strides, on the GPU of `stream`.
  virtual void copy(const View& destination, const View& source, const CudaStream& stream) = 0;

  /// Empty if the allocator keeps no statistics.
  virtual std::optional<AllocatorUsage> get_usage(Device device) = 0;

  virtual void log_warning(const std::string& message) = 0;
};

/// Registers the process's library, which must never be destroyed.
void set_device_library(DeviceLibrary& library);

/// Null if no adapter has registered one, as in a program that saves only raw buffers.
DeviceLibrary* get_device_library();

}  // namespace ckpt
