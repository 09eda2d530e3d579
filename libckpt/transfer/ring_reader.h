#pragma once

#include <span>
#include <vector>

#include "transfer/block_reader.h"

namespace ckpt {

/// Collective over `options.peers`. Ranks that need the same blocks each read a share of them, and
/// exchange the shares by a ring all-gather. `blocks` are sorted by location. Returns the blocks
/// that this rank must still read from the storage.
///
/// A rank whose read fails keeps forwarding, and a rank that receives a block with a wrong digest
/// returns it. An error is therefore thrown only after the last exchange, and blocks no other rank.
std::vector<BlockRead> read_in_rings(std::span<const BlockRead> blocks, BlockStore& store,
                                     const ReadOptions& options);

}  // namespace ckpt
