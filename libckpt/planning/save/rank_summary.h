// The data that a rank sends to rank 0 about its state.
#pragma once

#include <optional>
#include <vector>

#include "planning/save/flat_tree.h"
#include "planning/save/messages.h"

namespace ckpt {

/// Throws kInvalid for a shard inside a value that is stored as one unit, such as a PerRank.
ShardListing list_shards(const State& state, const FlatTree& flat_tree);

/// Returns the unsharded tensors that ranks compare: all except those in declared per-rank values.
std::vector<TensorId> list_compared_tensors(const State& state, const FlatTree& flat_tree);

/// `digests` is indexed by tensor, and may be nullopt if there is only one rank. Leaves `checks`
/// empty. With `include_tree`, the result's `rank_tree` points to the tree of `state`.
RankSummary summarize_rank(const State& state, const FlatTree& flat_tree,
                           const std::optional<std::vector<Digest>>& digests, bool include_tree);

}  // namespace ckpt
