// A save has these rounds:
//   1. The ranks send their tree signatures. Rank 0 begins the transaction, and chooses one
//      representative rank for each distinct tree.
//   2. Only for a new shard layout: the ranks list their shards, and rank 0 assigns the writers.
//   3. The ranks send digests of their values. Rank 0 merges the trees, and assigns the other
//   writes.
//   4. The ranks report that their part files are durable. Rank 0 commits.
#include "checkpoint/save_rounds.h"

#include <fmt/format.h>

#include <optional>
#include <utility>

#include "checkpoint/fingerprint.h"
#include "checkpoint/plan_cache.h"
#include "checkpoint/save_leader.h"
#include "distributed/coordinator_scope.h"
#include "formats/native/part_writer.h"
#include "planning/save/rank_summary.h"
#include "state/annotate.h"

namespace ckpt {
namespace {

using Messages = SaveLeader::Messages;

/// One rank's side of each round.
class RankSaver {
 public:
  RankSaver(const State& state, SaveLeader& leader, Coordinator& coordinator,
            const SaveHooks& hooks)
      : state_(state),
        flat_tree_(state.tree),
        leader_(leader),
        coordinator_(coordinator),
        hooks_(hooks) {}

  PartPlan plan_writes(Codec codec) {
    const BeginSaveResponse response = begin_save();
    transaction_token_ = response.transaction_token;
    RankSummary summary = summarize_state(response.is_representative);
    const auto assignment = decode<WriteAssignment>(coordinator_.exchange(
        coordinator_.rank() == 0 ? "" : encode(summary), [&](Messages messages) {
          return leader_.plan_writes(std::move(summary), std::move(messages));
        }));
    return plan_part(state_, flat_tree_, shard_assignment_->writes, assignment, codec);
  }

  void write_checkpoint(const Path& path, const NativeSaveOptions& options, Storage& storage) {
    PartPlan plan = plan_writes(options.compress ? Codec::kPlanes : Codec::kNone);
    const std::unique_ptr<WriteTransaction> joined =
        coordinator_.rank() == 0 ? nullptr
                                 : storage.join_transaction(resolve_path(path), transaction_token_);
    const WriteResult result = write_part(std::move(plan), joined ? *joined : leader_.transaction(),
                                          coordinator_.rank(), options.reuse_from, storage,
                                          state_.streams, coordinator_.make_progress_callback());
    if (hooks_.before_commit) hooks_.before_commit(state_);
    coordinator_.exchange(encode(result), [&](Messages messages) {
      Messages replies =
          leader_.commit(std::move(messages), options.metrics, hooks_.on_written, coordinator_);
      if (hooks_.after_commit) hooks_.after_commit();
      return replies;
    });
  }

 private:
  BeginSaveResponse begin_save() {
    ShardListing listing = list_shards(state_, flat_tree_);
    BeginSaveRequest request;
    if (coordinator_.size() > 1) request.signature = flat_tree_.signature(state_.tensors);
    if (!listing.entries.empty()) {
      request.sharding = compute_digest(fmt::format("{} {}", coordinator_.rank(), encode(listing)));
      if (auto cached = PlanCache<ShardAssignment>::find(request.sharding))
        shard_assignment_ = std::move(cached);
      request.cached_plan_key = shard_assignment_->plan_key;
    }
    auto response =
        decode<BeginSaveResponse>(coordinator_.exchange(encode(request), [&](Messages messages) {
          if (hooks_.on_arrival) hooks_.on_arrival();
          return leader_.begin_save(std::move(messages));
        }));
    if (response.list_shards) {
      if (!response.is_representative) listing.entries.clear();
      shard_assignment_ = PlanCache<ShardAssignment>::add(
          request.sharding,
          decode<ShardAssignment>(coordinator_.exchange(encode(listing), [&](Messages messages) {
            return leader_.plan_shards(std::move(messages));
          })));
    }
    return response;
  }

  // Digests every value that another rank may also have. A declared replica is no exception: DDP
  // averages gradients, but does not undo a write to a parameter on one rank.
  RankSummary summarize_state(bool is_representative) {
    const bool is_single_rank = coordinator_.size() == 1;
    const std::vector<TensorId> ids =
        is_single_rank ? std::vector<TensorId>() : list_compared_tensors(state_, flat_tree_);
    std::vector<View> views;
    views.reserve(ids.size() + shard_assignment_->checks.items.size());
    for (const TensorId id : ids) views.push_back(state_.tensors[id].views[0]);
    for (const Regions::Item& item : shard_assignment_->checks.items) {
      views.push_back(shard_assignment_->checks.view(item, state_));
    }
    const std::vector<Digest> fingerprints =
        compute_fingerprints(views, state_.streams, coordinator_.make_progress_callback());
    std::vector<Digest> digests(state_.tensors.size());
    for (size_t i = 0; i < ids.size(); ++i) digests[ids[i]] = fingerprints[i];
    RankSummary summary =
        summarize_rank(state_, flat_tree_, is_single_rank ? std::nullopt : std::optional(digests),
                       is_representative);
    summary.checks.assign(fingerprints.begin() + std::ssize(ids), fingerprints.end());
    return summary;
  }

  const State& state_;
  FlatTree flat_tree_;
  SaveLeader& leader_;
  Coordinator& coordinator_;
  const SaveHooks& hooks_;
  std::string transaction_token_;
  std::shared_ptr<const ShardAssignment> shard_assignment_ = std::make_shared<ShardAssignment>();
};

}  // namespace

PartPlan plan_rank_writes(const State& state, SaveLeader& leader, Coordinator& coordinator) {
  return RankSaver(state, leader, coordinator, {}).plan_writes(Codec::kNone);
}

void run_save(State state, const Path& path, Coordinator& coordinator,
              const NativeSaveOptions& options, Storage& storage, const SaveHooks& hooks) {
  // Destroyed after the abort, so that the other ranks stop writing before their files are deleted.
  SaveLeader leader(storage, path,
                    hooks.allows_user_files ? ReplacePolicy::kCheckpointAmongOtherFiles
                                            : ReplacePolicy::kCheckpoint);
  coordinator.run_or_abort([&] {
    const CancellationScope scope = make_cancellation_scope(coordinator);
    annotate(state);
    RankSaver(state, leader, coordinator, hooks).write_checkpoint(path, options, storage);
  });
  coordinator.finish();
}

}  // namespace ckpt
