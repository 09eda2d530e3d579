#pragma once

#include <vector>

#include "planning/save/messages.h"
#include "planning/save/shard_plan.h"

namespace ckpt {

/// A rank that has a tensor, and its local ID for that tensor.
struct Holder {
  int32_t rank = 0;
  int32_t tensor = 0;
};

/// A manifest tensor of which each holder has a full copy.
struct SharedTensor {
  int32_t id = 0;
  TensorInfo info;
  std::vector<Holder> holders;  ///< By rank.
};

struct MergedTree {
  Node tree;
  std::vector<SharedTensor> tensors;
  std::vector<std::vector<WriteAssignment::Value>> values;  ///< The per-rank values of each rank.
};

/// Merges the trees of all ranks. A value that is equal on all ranks that have it appears once, and
/// any other becomes a per-rank value. The tree of rank r is in
/// `summaries[representative_ranks[r]]`.
MergedTree merge_trees(const std::vector<RankSummary>& summaries,
                       const std::vector<int>& representative_ranks, const ShardPlan& shards);

}  // namespace ckpt
