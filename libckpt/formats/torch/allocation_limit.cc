#include "formats/torch/allocation_limit.h"

#include <algorithm>

#include "formats/pickle/parse_error.h"

namespace ckpt::torch_format {

void AllocationLimit::add_allowance(size_t pickle_bytes) {
  max_bytes_ =
      std::min(max_bytes_ + kBytesPerPickleByte * static_cast<int64_t>(pickle_bytes), kMaxBytes);
}

void AllocationLimit::charge(size_t bytes) {
  if ((used_bytes_ += static_cast<int64_t>(bytes)) <= max_bytes_) return;
  pickle::throw_parse_error(
      ErrorCode::kInvalid,
      "has values that expand to more than {} MiB, which is the limit for its size",
      max_bytes_ >> 20);
}

void AllocationLimit::charge_for_names(const Node& tree, size_t name_size, int depth) {
  // Names up to this size are included in a node's fixed charge.
  constexpr size_t kFreeNameBytes = 256;
  if (depth > 2 * kMaxDepth) throw_depth_limit();
  charge(name_size > kFreeNameBytes ? name_size : 0);
  const auto key_size = [](const auto& self, const Node& key) -> size_t {
    size_t size = key.text.size() + 4;
    for (const Node& part : key.children) size += self(self, part);
    return size;
  };
  for (size_t i = 0; i < tree.children.size(); ++i) {
    const bool has_key = tree.kind == Kind::kDict && i % 2 == 1;
    charge_for_names(tree.children[i],
                     name_size + (has_key ? key_size(key_size, tree.children[i - 1]) : 2),
                     depth + 1);
  }
}

void throw_depth_limit() {
  pickle::throw_parse_error(ErrorCode::kInvalid,
                            "has values that nest more than {} levels, which is the limit",
                            kMaxDepth);
}

}  // namespace ckpt::torch_format
