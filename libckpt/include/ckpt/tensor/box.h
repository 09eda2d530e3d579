#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace ckpt {

using Dims = std::vector<int64_t>;

/// Returns the number of elements of `shape`, which is 1 for a scalar.
int64_t count_elements(std::span<const int64_t> shape);

/// A rectangular region of a tensor.
struct Box {
  Dims offset;
  Dims shape;

  /// Returns the box that covers all of a tensor of `shape`.
  static Box from_shape(const Dims& shape) { return {Dims(shape.size()), shape}; }

  bool operator==(const Box&) const = default;
};

/// Returns true if `box` is well-formed and lies inside a tensor of `shape`. Does not overflow for
/// any input.
bool is_within_shape(const Box& box, const Dims& shape);

/// Returns the intersection of `a` and `b`, or nullopt if it is empty.
std::optional<Box> intersect(const Box& a, const Box& b);

/// Returns `box` with dimension `dim` narrowed to [begin, end), or unchanged if `dim` is negative.
Box slice_dimension(Box box, int dim, int64_t begin, int64_t end);

/// Splits elements [begin, end) of `box`, counted in row-major order, into consecutive boxes that
/// are each contiguous in that order.
std::vector<Box> split_range(const Box& box, int64_t begin, int64_t end);

/// Returns true if `boxes` cover every element of `region` exactly once, and no other element.
/// Takes time linear in the number of boxes.
bool is_exact_cover(std::span<const Box> boxes, const Box& region);

}  // namespace ckpt
