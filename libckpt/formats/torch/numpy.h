// Decodes pickled NumPy dtypes, arrays and scalars.
#pragma once

#include <optional>
#include <string>

#include "formats/torch/common.h"

namespace ckpt::torch_format {

struct PickledArray {
  Node dtype;  ///< The dtype descriptor, as in a .npy header.
  Dims shape;
  const Value* data = nullptr;  ///< Bytes, or a list for objects and variable strings.
  Dims axes{};                  ///< In storage order, outermost first.
  bool is_scalar = false;

  /// Returns the strides in bytes.
  [[nodiscard]] Dims strides(int64_t element_size) const;
};

/// Returns the content of a bytes or bytearray value of any protocol, or nullopt for other values.
std::optional<std::string> as_bytes(const Value& value, AllocationLimit& allocation_limit);

std::optional<Node> as_numpy_dtype(const Value& value, AllocationLimit& allocation_limit,
                                   int depth = 0);
std::optional<PickledArray> as_array(const Value& value, AllocationLimit& allocation_limit);

/// Reorders the elements in `bytes` to row-major order. Its size must be a multiple of the element
/// count.
std::string to_row_major(const PickledArray& array, std::string bytes);

/// Convert between a NumPy descriptor such as "<f4" and the equivalent PyTorch dtype.
std::optional<DType> to_torch_dtype(const Node& descriptor);
std::optional<std::string> to_numpy_descriptor(const DType& dtype);

}  // namespace ckpt::torch_format
