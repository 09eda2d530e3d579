#pragma once

#include <memory>

#include "device/cuda/cuda_streams.h"

namespace ckpt {

/// Allocates, for one snapshot, the GPU memory that the process does not need even at its peak. The
/// GPU's context must be current, and the previous snapshot's memory must have been freed.
class DeviceBudget {
 public:
  explicit DeviceBudget(const CudaStream& stream);

  /// Memory from the DeviceLibrary, for use on the stream. Null if `size` exceeds the remaining
  /// budget.
  std::shared_ptr<std::byte> allocate(int64_t size);

 private:
  struct History;

  CudaStream stream_;
  History& history_;
  int64_t limit_bytes_ = 0;
  int64_t allocated_bytes_ = 0;
};

}  // namespace ckpt
