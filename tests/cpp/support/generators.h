// Random geometry, for use inside rc::check.
#pragma once

#include <rapidcheck.h>

#include <vector>

#include "ckpt/tensor/box.h"

namespace ckpt::test {

/// From `low` to `high`, both included, whatever the test's size.
inline int64_t any_number(int64_t low, int64_t high) {
  return *rc::gen::resize(100, rc::gen::inRange(low, high + 1));
}

inline Dims any_shape(int64_t max_dimension_count = 4, int64_t max_extent = 7) {
  Dims shape(any_number(0, max_dimension_count));
  for (int64_t& extent : shape) extent = any_number(1, max_extent);
  return shape;
}

/// Never empty.
inline Box any_box(const Dims& shape) {
  Box box;
  for (const int64_t extent : shape) {
    box.offset.push_back(any_number(0, extent - 1));
    box.shape.push_back(any_number(1, extent - box.offset.back()));
  }
  return box;
}

/// Boxes that tile `shape`, some of them empty.
inline std::vector<Box> any_tiling(const Dims& shape) {
  std::vector<Box> boxes = {Box::from_shape(shape)};
  for (int64_t split_count = shape.empty() ? 0 : any_number(0, 8); split_count > 0; --split_count) {
    Box& box = boxes[any_number(0, std::ssize(boxes) - 1)];
    const int dim = static_cast<int>(any_number(0, std::ssize(shape) - 1));
    const int64_t end = box.offset[dim] + box.shape[dim];
    const int64_t at = any_number(box.offset[dim], end);
    const Box second = slice_dimension(box, dim, at, end);
    box = slice_dimension(box, dim, box.offset[dim], at);
    boxes.push_back(second);
  }
  return boxes;
}

}  // namespace ckpt::test
