// The size limit and allocation helpers for trees with millions of nodes.
#pragma once

#include "base/huge_pages.h"
#include "base/throw_error.h"
#include "ckpt/state/node.h"

namespace ckpt {

/// The maximum serialized size of a tree with its non-tensor values.
inline constexpr size_t kMaxStoredTreeBytes = size_t{1500} << 20;

/// Throws kInvalid if `bytes` exceeds kMaxStoredTreeBytes.
inline void check_stored_tree_size(size_t bytes) {
  if (bytes <= kMaxStoredTreeBytes) return;
  throw_error(
      ErrorCode::kInvalid,
      "the state's non-tensor values exceed the limit of {} MiB. Keep bulk data in tensors or "
      "arrays.",
      kMaxStoredTreeBytes >> 20);
}

inline void reserve_children(Node& node, size_t count) {
  node.children.reserve(count);
  advise_huge_pages(node.children.data(), count * sizeof(Node));
}

inline Node copy_tree(const Node& node) {
  Node copy = node.copy_without_children();
  reserve_children(copy, node.children.size());
  for (const Node& child : node.children) copy.children.push_back(copy_tree(child));
  return copy;
}

}  // namespace ckpt
