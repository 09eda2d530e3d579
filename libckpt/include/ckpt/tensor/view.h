#pragma once

#include <cstddef>

#include "ckpt/base/device.h"
#include "ckpt/tensor/box.h"

namespace ckpt {

/// A non-owning, strided view of the memory that holds one box of a tensor.
struct View {
  std::byte* data = nullptr;  ///< The box's first element. A device pointer on a GPU.
  Box box;                    ///< In the coordinates of the global tensor.
  Dims strides;               ///< In bytes; none is negative.
  int element_size = 1;
  Device device;
  /// Describes a lazily negated or conjugated view. If bit i is set, a reader must invert the most
  /// significant bit of byte i of each element.
  uint16_t sign_flips = 0;

  /// Returns a contiguous, row-major view of `data`.
  static View make_dense(void* data, Box box, int element_size, Device device = Device::host());

  /// Returns the view of `region`, which must lie inside `box`.
  [[nodiscard]] View slice(Box region) const;

  /// Returns true if the elements are contiguous and in row-major order.
  [[nodiscard]] bool is_dense() const;
  [[nodiscard]] int64_t bytes() const { return count_elements(box.shape) * element_size; }
};

}  // namespace ckpt
