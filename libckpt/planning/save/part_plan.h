#pragma once

#include <array>
#include <span>
#include <vector>

#include "planning/index/page.h"
#include "planning/save/flat_tree.h"
#include "planning/save/messages.h"

namespace ckpt {

/// The source of each byte that one rank writes.
struct PartPlan {
  struct Block {
    size_t view = 0;    ///< Indexes `views`.
    int64_t begin = 0;  ///< A byte offset into the view, in row-major order.
    int64_t size = 0;   ///< Before any compression.
    Section section = Section::kShards;
    size_t index = 0;  ///< The index among the blocks of that section's page.
  };

  Codec codec = Codec::kNone;
  std::vector<View> views;
  std::vector<TensorId> view_tensors;     ///< For each view, its tensor's id in the rank's state.
  std::vector<TensorId> view_stored_ids;  ///< For each view, its tensor's id in the checkpoint.
  std::vector<Block> blocks;
  std::array<Page, kSectionCount> pages;  ///< Complete except for the blocks' extents.

  [[nodiscard]] Extent& extent(const Block& block) {
    return pages[static_cast<int>(block.section)].blocks[block.index];
  }
};

PartPlan plan_part(const State& state, const FlatTree& flat_tree, const Regions& shards,
                   const WriteAssignment& assignment, Codec codec = Codec::kNone);

/// One write request, aligned for direct I/O, with the offsets of uncompressed blocks.
struct BlockSpan {
  int64_t offset = 0;
  int64_t size = 0;
  std::span<const PartPlan::Block> blocks;
  std::vector<int64_t> offsets{};  ///< Of the blocks, within the span.
};

/// Assigns file offsets to `blocks`. Each span has at least one block, and otherwise at most
/// `span_bytes`.
std::vector<BlockSpan> split_into_spans(std::span<const PartPlan::Block> blocks,
                                        int64_t span_bytes);

}  // namespace ckpt
