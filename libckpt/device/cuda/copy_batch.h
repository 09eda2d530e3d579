#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "device/cuda/cuda_streams.h"

namespace ckpt {

/// Contiguous copies to, from or within one GPU, to be submitted in as few driver calls as
/// possible.
class CopyBatch {
 public:
  void add(const std::byte* destination, const std::byte* source, int64_t size);

  [[nodiscard]] bool empty() const { return copies_.empty(); }

  /// Queues the copies on `stream`, in no particular order, and empties the batch.
  void submit(const CudaStream& stream);

 private:
  struct Copy {
    const std::byte* destination;
    const std::byte* source;
    size_t size;
  };

  std::vector<Copy> copies_;
};

}  // namespace ckpt
