#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "codec/planes.h"
#include "planning/index/manifest.h"

namespace ckpt {

/// One stored box of a tensor: its elements in row-major order, split into blocks.
struct Chunk {
  TensorId tensor = 0;
  Box box;
  uint32_t first_block = 0;
  Codec codec =
      Codec::kNone;  ///< Applies to the blocks whose stored size is below their data size.
};

/// The part of the index that one rank writes about its data.
struct Page {
  std::vector<Chunk> chunks;  ///< Sorted by tensor, then by offset.
  std::vector<Extent> blocks;
  std::vector<TensorInfo> tensors;  ///< Per-rank tensors. Their IDs follow those of the manifest.
  Node values = Node::dict();       ///< From slot to value, sorted by slot.

  void sort_chunks();
  [[nodiscard]] const Chunk* find(TensorId tensor, const Box& box) const;
  [[nodiscard]] bool empty() const { return chunks.empty() && values.children.empty(); }
};

/// The blocks' `part` indexes `parts`.
std::string encode_page(const Page& page, const std::vector<std::string>& parts);

/// Parses untrusted bytes into a validated page, whose blocks' `part` indexes the manifest's parts.
/// Throws as decode_manifest() does.
Page decode_page(std::string_view bytes, const Manifest& manifest);

/// Serializes `tree`. Equal trees give equal bytes.
std::string encode_tree(const Node& tree);
Node decode_tree(std::string_view bytes);

}  // namespace ckpt
