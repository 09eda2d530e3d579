// Iteration over tensor elements in bounded memory.
#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "ckpt/state/source.h"

namespace ckpt::cli {

struct ScanTensor {
  Source* source = nullptr;
  TensorId id = 0;
};

/// One tensor, or two of one shape.
struct ScanItem {
  std::string name;
  ScanTensor a;
  ScanTensor b{};
};

/// Receives `count` elements of each tensor of an item, from element `first` on.
using ScanVisitor = std::function<void(size_t item, int64_t first, int64_t count,
                                       const std::byte* a, const std::byte* b)>;

/// Visits every element once, in slices, from several threads.
void scan_tensors(std::span<const ScanItem> items, const ProgressCallback& on_progress,
                  const ScanVisitor& visit);

/// The number of elements that are converted to doubles at a time. They fit the L1 cache.
inline constexpr int64_t kBatchSize = 1024;
using Batch = std::array<double, 2 * kBatchSize>;

/// Converts up to kBatchSize of the `count` elements, from `index` on. A complex element yields two
/// numbers.
std::span<double> decode_batch(const DType& dtype, const std::byte* elements, int64_t index,
                               int64_t count, Batch& batch);

}  // namespace ckpt::cli
