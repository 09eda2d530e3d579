// Assigns shards to the ranks that write them. The plan depends only on the sharding, so it is
// reused across saves.
#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "planning/index/layout.h"
#include "planning/save/messages.h"

namespace ckpt {

struct ShardPlan {
  /// One of a rank's ShardAssignment::checks.
  struct Check {
    int32_t rank = 0;
    int32_t index = 0;
  };

  /// Two copies of the same elements.
  struct Comparison {
    Check first;
    Check second;
    int32_t tensor = 0;
  };

  Digest key;
  /// The first tensors of the manifest.
  std::vector<TensorInfo> tensors;
  std::vector<std::string> names;
  std::vector<uint32_t> tensor_layouts;
  LayoutTable layouts;
  /// Keyed by representative rank and FlatTree index.
  std::map<std::pair<int, size_t>, TensorId> ids;
  std::vector<Comparison> comparisons;
};

/// Fills `assignments` with one element per rank. The entries of rank r are in
/// `listings[representative_ranks[r]]`. Throws kInvalid, naming the tensor, if its shards leave a
/// gap or ranks declare it differently.
ShardPlan plan_shards(const Digest& key, const std::vector<ShardListing>& listings,
                      const std::vector<int>& representative_ranks,
                      std::vector<ShardAssignment>& assignments);

/// Throws kInvalid, naming the tensor, if overlapping shards have different values.
void check_shards_agree(const ShardPlan& plan, const std::vector<RankSummary>& summaries);

}  // namespace ckpt
