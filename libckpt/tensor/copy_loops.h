#pragma once

#include <cstddef>
#include <vector>

#include "ckpt/tensor/view.h"

namespace ckpt {

/// One loop of a strided copy. Strides are in bytes.
struct Loop {
  int64_t count = 1;
  int64_t destination_stride = 0;
  int64_t source_stride = 0;
};

/// A copy between two views of one shape, as the fewest nested loops around a contiguous run.
struct CopyLoops {
  CopyLoops(const View& destination, const View& source);

  /// Removes and returns the innermost loop, or a loop of one iteration if there is none.
  Loop pop();

  /// Calls `body(destination, source)` with the two addresses of each iteration.
  template <class Body>
  void for_each(std::byte* destination, std::byte* source, const Body& body,
                size_t depth = 0) const {
    if (depth == loops.size()) return body(destination, source);
    const Loop& loop = loops[depth];
    for (int64_t i = 0; i < loop.count; ++i) {
      for_each(destination + i * loop.destination_stride, source + i * loop.source_stride, body,
               depth + 1);
    }
  }

  std::vector<Loop> loops;  ///< Outermost first, by descending destination stride.
  int64_t run = 0;          ///< The size of the contiguous run, in bytes.
};

}  // namespace ckpt
