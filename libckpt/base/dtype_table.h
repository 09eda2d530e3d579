// The properties of PyTorch's dtypes. A format keeps only its own code for each dtype name.
#pragma once

#include <cmath>
#include <optional>
#include <string_view>

#include "ckpt/base/dtype.h"

namespace ckpt {

/// A finite number converts to a dtype without overflow if it lies strictly between `lower` and
/// `upper`. For a floating-point dtype, those are the least magnitudes that round beyond its
/// maximum.
struct NumericRange {
  double lower = 0;
  double upper = 0;
  bool has_infinity = false;
  bool has_nan = false;

  [[nodiscard]] bool contains(double value) const {
    if (value > lower && value < upper) return true;
    return std::isnan(value) ? has_nan : has_infinity && std::isinf(value);
  }

  [[nodiscard]] bool contains(const NumericRange& other) const {
    return lower <= other.lower && upper >= other.upper && has_infinity >= other.has_infinity &&
           has_nan >= other.has_nan;
  }
};

/// kInteger includes bool. A kOpaque element is quantized, packed or uninterpreted.
enum class DTypeKind { kFloat, kComplex, kInteger, kOpaque };

struct DTypeInfo {
  std::string_view name;
  int size = 1;
  DTypeKind kind = DTypeKind::kOpaque;
  NumericRange range{};  ///< Of each component, for a complex dtype. Empty for kOpaque.
};

/// Returns null unless the table has a dtype with this name and size.
const DTypeInfo* find_dtype_info(const DType& dtype);

/// Returns the dtype that PyTorch calls `torch.<name>`, or nullopt if there is none.
std::optional<DType> find_dtype(std::string_view name);

}  // namespace ckpt
