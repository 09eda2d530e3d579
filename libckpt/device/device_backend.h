#pragma once

#include <memory>
#include <vector>

#include "ckpt/tensor/view.h"

namespace ckpt {

/// Copies between contiguous buffers and tensors of any strides on one device. Copies are batched:
/// they may start as late as wait() and run in any order, so neither side of a copy may be accessed
/// until wait() returns. Not thread-safe.
///
/// `begin` and `size` are in bytes and are multiples of the element size. On a GPU, `size` is at
/// most StagingBuffer::kBytes unless the view is dense.
class DeviceBackend {
 public:
  virtual ~DeviceBackend() = default;

  /// Copies a range of `source`, in row-major order, to `destination`. That is host memory, or
  /// memory on the same device if the strides of `source` are in descending order.
  virtual void gather(const View& source, int64_t begin, int64_t size, std::byte* destination) = 0;

  /// Copies to `destination` the elements that it shares with a range of `chunk`. `source` is host
  /// memory that holds that range in row-major order.
  virtual void scatter(std::byte* source, const Box& chunk, int64_t begin, int64_t size,
                       const View& destination) = 0;

  virtual void wait() = 0;
};

/// The backend for host tensors. Its copies are synchronous, so all threads can share it.
DeviceBackend& get_host_backend();

/// The same box of a tensor, in a contiguous buffer and in the tensor's own memory.
struct ViewPair {
  View buffer;
  View tensor;
};

/// Splits a byte range of `chunk`, which `buffer` holds in row-major order, into boxes, and returns
/// the intersection of each with `tensor`.
std::vector<ViewPair> pair_views(std::byte* buffer, Device buffer_device, const Box& chunk,
                                 int64_t begin, int64_t size, const View& tensor);

}  // namespace ckpt
