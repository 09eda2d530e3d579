#include "checkpoint/save_leader.h"

#include <algorithm>

#include "checkpoint/plan_cache.h"
#include "formats/native/manifest_file.h"
#include "planning/save/save_plan.h"
#include "storage/staging.h"

namespace ckpt {
namespace {

using Messages = SaveLeader::Messages;

// These two free each item after converting it, so that rank 0 never holds all items in both forms.
template <class Message>
void decode_messages(size_t first_rank, Messages& messages, std::vector<Message>& decoded) {
  for (size_t rank = first_rank; rank < messages.size(); ++rank) {
    decoded.push_back(decode<Message>(std::exchange(messages[rank], {})));
  }
}

template <class Message>
Messages encode_messages(std::vector<Message> items) {
  Messages messages;
  for (Message& item : items) messages.push_back(encode(std::exchange(item, {})));
  return messages;
}

}  // namespace

Messages SaveLeader::begin_save(Messages messages) {
  std::vector<BeginSaveRequest> requests;
  decode_messages(0, messages, requests);
  representative_ranks_ = choose_representative_ranks(requests);
  std::vector<Digest> layout;
  for (const BeginSaveRequest& request : requests)
    layout.insert(layout.end(), {request.signature, request.sharding});
  plan_key_ = compute_digest(layout.data(), layout.size() * sizeof(Digest));
  if (std::ranges::all_of(
          requests, [](const BeginSaveRequest& request) { return request.sharding == Digest{}; })) {
    shard_plan_ = std::make_shared<ShardPlan>();
  } else if (std::ranges::all_of(requests, [&](const BeginSaveRequest& request) {
               return request.sharding == Digest{} || request.cached_plan_key == plan_key_;
             })) {
    shard_plan_ = PlanCache<ShardPlan>::find(plan_key_);
  }

  if (storage_ != nullptr) transaction_ = begin_output(*storage_, path_, kNativeFormat, policy_);
  const std::string token = transaction_ ? transaction_->get_token() : "";
  for (int rank = 0; rank < std::ssize(messages); ++rank) {
    messages[rank] = encode(
        BeginSaveResponse{token, representative_ranks_[rank] == rank, shard_plan_ == nullptr});
  }
  return messages;
}

Messages SaveLeader::plan_shards(Messages messages) {
  std::vector<ShardListing> listings;
  decode_messages(0, messages, listings);
  std::vector<ShardAssignment> assignments;
  shard_plan_ = PlanCache<ShardPlan>::add(
      plan_key_, ckpt::plan_shards(plan_key_, listings, representative_ranks_, assignments));
  return encode_messages(std::move(assignments));
}

Messages SaveLeader::plan_writes(RankSummary local_summary, Messages messages) {
  std::vector<RankSummary> summaries;
  summaries.push_back(std::move(local_summary));
  decode_messages(1, messages, summaries);
  SavePlan plan = plan_save(summaries, representative_ranks_, *shard_plan_);
  manifest_ = std::move(plan.manifest);
  return encode_messages(std::move(plan.assignments));
}

Messages SaveLeader::commit(Messages messages, const Metrics& metrics,
                            const std::function<void(Manifest&)>& on_written,
                            Coordinator& coordinator) {
  std::vector<WriteResult> results;
  decode_messages(0, messages, results);
  record_write_results(manifest_, transaction_->id(), results);
  manifest_.metrics = metrics;
  if (on_written) on_written(manifest_);
  write_manifest(*transaction_, manifest_);
  commit_save(*storage_, *transaction_, coordinator);
  transaction_.reset();
  return Messages(1);
}

void commit_save(Storage& storage, WriteTransaction& transaction, Coordinator& coordinator) {
  coordinator.claim_outcome();
  const std::vector<Path> deleted = transaction.commit();
  run_ignoring_errors([&] {
    // In an overwrite of the same format, the old index file's path now holds the new one.
    const bool is_overwrite = std::ranges::any_of(deleted, [&](const Path& file) {
      return !is_part_name(file.filename().native()) &&
             storage.get_file_type(file) == FileType::kFile;
    });
    if (is_overwrite) return;
    for (const std::string& message : format_deletions(storage, deleted)) coordinator.log(message);
  });
}

}  // namespace ckpt
