#include "formats/native/native_source.h"

#include <algorithm>

#include "formats/native/manifest_file.h"
#include "formats/native/part_writer.h"
#include "formats/nodes.h"
#include "formats/ranges.h"
#include "planning/save/save_plan.h"

namespace ckpt {
namespace {

class NativeWriter {
 public:
  NativeWriter(Source& source, const FormatOptions& options)
      : source_(source),
        options_(options),
        rank_count_(options.ranks > 0 ? options.ranks : source.info().ranks),
        shards_(rank_count_),
        values_(rank_count_) {
    manifest_.tree = source.tree();
    TensorId tensor_count = 0;
    for_each_node(Kind::kTensor, manifest_.tree, [&](const Node& leaf) {
      tensor_count = std::max(tensor_count, leaf.number + 1);
    });
    stored_ids_.assign(tensor_count, -1);
    for (TensorId id = 0; id < tensor_count; ++id) {
      const TensorInfo& info = source.tensor(id);
      // The view has no memory, because write_part() reads the elements from `source`.
      const View view{
          nullptr, Box::from_shape(info.shape), Dims(info.shape.size()), info.dtype.size, {}};
      state_.tensors.push_back({info, {view}});
    }
    add_tensors(manifest_.tree);
    manifest_.layouts = std::move(layouts_.layouts);
  }

  void write_checkpoint(WriteTransaction& transaction) {
    manifest_.metrics = options_.metrics;
    std::vector<WriteResult> results(rank_count_);
    for (int rank = 0; rank < rank_count_; ++rank) {
      manifest_.value_pages.push_back(get_page_index(Section::kPerRank, rank, rank_count_));
      if (shards_[rank].items.empty() && values_[rank].empty()) continue;
      WriteAssignment assignment{std::ssize(manifest_.tensors), stored_ids_, {}, {}};
      state_.tree = Node::list();
      for (auto& [slot, value] : values_[rank]) {
        state_.tree.children.push_back(Node::object(tag::kPerRank, std::move(value)));
        assignment.values.push_back({static_cast<int32_t>(state_.tree.children.size()), slot});
      }
      results[rank] = write_part(plan_part(state_, FlatTree(state_.tree), shards_[rank], assignment,
                                           options_.compress ? Codec::kPlanes : Codec::kNone),
                                 transaction, rank, {}, get_default_storage(), {},
                                 options_.on_progress, &source_);
    }
    record_write_results(manifest_, transaction.id(), results);
    write_manifest(transaction, manifest_);
  }

 private:
  // Adds the tensors under `node` to the manifest, and moves per-rank values to their ranks. Values
  // of a different rank count stay inline, so that a restore can see that count.
  void add_tensors(Node& node) {
    if (node.kind == Kind::kTensor) {
      if (stored_ids_[node.number] < 0) add_tensor(node.number);
      node.number = stored_ids_[node.number];
    } else if (node.kind == Kind::kByRank && std::ssize(node.children) == rank_count_) {
      add_multi_rank_tensors(node);
      for (int rank = 0; rank < rank_count_; ++rank) {
        Node& value = node.children[rank];
        if (value != kNoValue) values_[rank].emplace_back(slot_count_, std::move(value));
      }
      node = {Kind::kByRank, slot_count_++};
    } else {
      for (Node& child : node.children) add_tensors(child);
    }
  }

  // Stores a tensor once if the values of several ranks contain it.
  void add_multi_rank_tensors(const Node& by_rank) {
    for (int rank = 0; rank < rank_count_; ++rank) {
      for_each_node(Kind::kTensor, by_rank.children[rank], [&](const Node& leaf) {
        const int first_rank = first_ranks_.try_emplace(leaf.number, rank).first->second;
        if (first_rank != rank && stored_ids_[leaf.number] < 0) add_tensor(leaf.number);
      });
    }
  }

  // Without `options_.ranks`, splits only a tensor that the source stores in several chunks.
  void add_tensor(TensorId id) {
    const TensorInfo& info = source_.tensor(id);
    const auto stored = stored_ids_[id] = static_cast<int32_t>(manifest_.tensors.size());
    manifest_.tensors.push_back(info);
    const int64_t shard_count = options_.ranks > 0
                                    ? rank_count_
                                    : std::clamp<int64_t>(source_.chunk_count(id), 1, rank_count_);
    const std::vector<Box> boxes = split_rows(info.shape, shard_count);
    std::vector<Placement> placements;
    for (int rank = 0; info.bytes() > 0 && rank < std::ssize(boxes); ++rank) {
      placements.push_back({boxes[rank], get_page_index(Section::kShards, rank, rank_count_)});
      shards_[rank].add({static_cast<int32_t>(id), 0, stored},
                        info.shape.empty() ? nullptr : &boxes[rank]);
    }
    manifest_.tensor_layouts.push_back(layouts_.add(placements));
  }

  Source& source_;
  const FormatOptions& options_;
  int rank_count_;
  State state_;
  std::vector<int32_t> stored_ids_;
  std::map<TensorId, int> first_ranks_;
  std::vector<Regions> shards_;                                // By rank.
  std::vector<std::vector<std::pair<int32_t, Node>>> values_;  // By rank: slots and values.
  int32_t slot_count_ = 0;
  LayoutTable layouts_;
  Manifest manifest_;
};

}  // namespace

void write_native(Source& source, WriteTransaction& transaction, const FormatOptions& options) {
  NativeWriter(source, options).write_checkpoint(transaction);
}

}  // namespace ckpt
