#pragma once

#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "ckpt/checkpoint/save.h"
#include "formats/replacement.h"
#include "planning/index/manifest.h"
#include "planning/save/shard_plan.h"

namespace ckpt {

/// Rank 0's side of each round of a save. Each function maps one message per rank to the replies.
/// Destroying it before commit() aborts the save.
class SaveLeader {
 public:
  using Messages = std::vector<std::string>;

  SaveLeader(Storage& storage, Path path, ReplacePolicy policy = ReplacePolicy::kCheckpoint)
      : storage_(&storage), path_(std::move(path)), policy_(policy) {}

  /// Only plans: it begins no transaction, and cannot commit.
  SaveLeader() = default;

  /// From BeginSaveRequest to BeginSaveResponse. Begins the transaction.
  Messages begin_save(Messages messages);

  /// From ShardListing to ShardAssignment, if the responses had `list_shards`.
  Messages plan_shards(Messages messages);

  /// From RankSummary to WriteAssignment. Rank 0's summary, the largest, is not serialized.
  Messages plan_writes(RankSummary local_summary, Messages messages);

  /// From WriteResult to an empty reply, once the checkpoint is durable.
  Messages commit(Messages messages, const Metrics& metrics,
                  const std::function<void(Manifest&)>& on_written, Coordinator& coordinator);

  /// Valid from begin_save() until commit().
  [[nodiscard]] WriteTransaction& transaction() const { return *transaction_; }

  /// Valid after plan_writes().
  [[nodiscard]] const Manifest& manifest() const { return manifest_; }

 private:
  Storage* storage_ = nullptr;
  Path path_;
  ReplacePolicy policy_ = ReplacePolicy::kCheckpoint;
  std::vector<int> representative_ranks_;
  Digest plan_key_;
  std::shared_ptr<const ShardPlan> shard_plan_;
  std::unique_ptr<WriteTransaction> transaction_;
  Manifest manifest_;
};

/// Commits a save, as its irreversible step. Logs the files that it deletes, unless it only
/// overwrites a checkpoint of the same format.
void commit_save(Storage& storage, WriteTransaction& transaction, Coordinator& coordinator);

}  // namespace ckpt
