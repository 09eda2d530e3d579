// Assigns data to the ranks that write it. No I/O, so one process can plan for thousands of ranks.
#pragma once

#include <span>
#include <vector>

#include "planning/index/manifest.h"
#include "planning/save/messages.h"
#include "planning/save/shard_plan.h"

namespace ckpt {

/// Returns, for each rank, the lowest rank with the same signature.
std::vector<int> choose_representative_ranks(std::span<const BeginSaveRequest> requests);

struct SavePlan {
  Manifest manifest;  ///< Without its id, parts and pages.
  std::vector<WriteAssignment> assignments;
};

/// Extends the plan for `shards` with the ranks' unsharded tensors and non-tensor values.
SavePlan plan_save(const std::vector<RankSummary>& summaries,
                   const std::vector<int>& representative_ranks, const ShardPlan& shards);

/// Adds the part files and pages that each rank wrote to a planned `manifest`.
void record_write_results(Manifest& manifest, uint64_t save_id,
                          std::span<const WriteResult> results);

}  // namespace ckpt
