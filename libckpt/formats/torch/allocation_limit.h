#pragma once

#include <cstddef>
#include <cstdint>

#include "ckpt/state/node.h"

namespace ckpt::torch_format {

/// Bounds the memory and time spent on decoding pickles into a tree. A pickle can repeat a value in
/// two bytes through its memo, whereas the tree holds a full copy.
class AllocationLimit {
 public:
  static constexpr int64_t kBaseBytes = 128 << 20;
  static constexpr int64_t kBytesPerPickleByte = 128;
  static constexpr int64_t kMaxBytes = int64_t{8} << 30;

  /// Raises the limit in proportion to the size of a pickle that is being decoded.
  void add_allowance(size_t pickle_bytes);
  /// Throws kInvalid if the total exceeds the limit.
  void charge(size_t bytes);
  [[nodiscard]] int64_t remaining_bytes() const { return max_bytes_ - used_bytes_; }

  /// Charges for the full names of the nodes of `tree`, and checks its depth.
  void charge_for_names(const Node& tree, size_t name_size = 0, int depth = 0);

 private:
  int64_t max_bytes_ = kBaseBytes;
  int64_t used_bytes_ = 0;
};

[[noreturn]] void throw_depth_limit();

}  // namespace ckpt::torch_format
