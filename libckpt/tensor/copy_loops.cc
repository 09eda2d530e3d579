#include "tensor/copy_loops.h"

#include <algorithm>

namespace ckpt {

CopyLoops::CopyLoops(const View& destination, const View& source) : run(destination.element_size) {
  std::vector<Loop> dims;
  for (size_t d = 0; d < destination.strides.size(); ++d) {
    if (destination.box.shape[d] != 1)
      dims.push_back({destination.box.shape[d], destination.strides[d], source.strides[d]});
  }
  std::ranges::sort(dims, {}, &Loop::destination_stride);
  for (const Loop& dim : dims) {
    if (loops.empty() && dim.destination_stride == run && dim.source_stride == run) {
      run *= dim.count;
    } else if (!loops.empty() &&
               dim.destination_stride == loops.back().destination_stride * loops.back().count &&
               dim.source_stride == loops.back().source_stride * loops.back().count) {
      loops.back().count *= dim.count;
    } else {
      loops.push_back(dim);
    }
  }
  std::ranges::reverse(loops);
}

Loop CopyLoops::pop() {
  if (loops.empty()) return {1, run, run};
  const Loop inner = loops.back();
  loops.pop_back();
  return inner;
}

}  // namespace ckpt
