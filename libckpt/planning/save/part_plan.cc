#include "planning/save/part_plan.h"

#include <algorithm>
#include <utility>

#include "ckpt/storage/storage.h"

namespace ckpt {
namespace {

constexpr int64_t kCacheLine = 64;

int64_t round_up(int64_t value, int64_t alignment) {
  return (value + alignment - 1) / alignment * alignment;
}

class PartPlanner {
 public:
  PartPlanner(const State& state, const WriteAssignment& assignment, Codec codec)
      : state_(state), assignment_(assignment), stored_as_(assignment.stored_as) {
    plan_.codec = codec;
  }

  PartPlan plan_blocks(const FlatTree& flat_tree, const Regions& shards) {
    for (const Regions::Item& item : shards.items) {
      add_chunk(Section::kShards, item.tensor, item.stored_as, shards.view(item, state_));
    }
    for (const Regions::Item& item : assignment_.replicas.items) {
      add_chunk(Section::kReplicas, item.tensor, item.stored_as,
                assignment_.replicas.view(item, state_));
    }
    for (const WriteAssignment::Value& value : assignment_.values) {
      const Node& node = *flat_tree[value.entry].node;
      Node stored = value.keys_only != 0            ? list_keys(node)
                    : node.is_object(tag::kPerRank) ? node.children[0]
                                                    : node;
      for_each_node(Kind::kTensor, stored,
                    [&](Node& leaf) { leaf.number = assign_stored_id(leaf.number); });
      get_page(Section::kPerRank).values.add(Node::integer(value.slot), std::move(stored));
    }
    for (Page& page : plan_.pages) page.sort_chunks();
    return std::move(plan_);
  }

 private:
  Page& get_page(Section section) { return plan_.pages[static_cast<int>(section)]; }

  static Node list_keys(const Node& dict) {
    Node keys = Node::list();
    for (size_t i = 0; i < dict.children.size(); i += 2) keys.children.push_back(dict.children[i]);
    return keys;
  }

  // Returns the stored ID of a tensor in a per-rank value. If it is not in the manifest, adds it to
  // this rank's page.
  TensorId assign_stored_id(TensorId id) {
    if (stored_as_[id] >= 0) return stored_as_[id];
    const Tensor& tensor = state_.tensors[id];
    std::vector<TensorInfo>& local_tensors = get_page(Section::kPerRank).tensors;
    stored_as_[id] = static_cast<int32_t>(assignment_.shared_count + std::ssize(local_tensors));
    local_tensors.push_back(tensor.info);
    if (tensor.info.bytes() > 0) add_chunk(Section::kPerRank, id, stored_as_[id], tensor.views[0]);
    return stored_as_[id];
  }

  void add_chunk(Section section, TensorId state_id, TensorId id, View view) {
    Page& index = get_page(section);
    index.chunks.push_back({id, view.box, static_cast<uint32_t>(index.blocks.size()), plan_.codec});
    for (int64_t begin = 0; begin < view.bytes(); begin += kBlockBytes) {
      plan_.blocks.push_back({plan_.views.size(), begin,
                              std::min(kBlockBytes, view.bytes() - begin), section,
                              index.blocks.size()});
      index.blocks.emplace_back();
    }
    plan_.views.push_back(std::move(view));
    plan_.view_tensors.push_back(state_id);
    plan_.view_stored_ids.push_back(id);
  }

  const State& state_;
  const WriteAssignment& assignment_;
  std::vector<int32_t> stored_as_;
  PartPlan plan_;
};

}  // namespace

PartPlan plan_part(const State& state, const FlatTree& flat_tree, const Regions& shards,
                   const WriteAssignment& assignment, Codec codec) {
  return PartPlanner(state, assignment, codec).plan_blocks(flat_tree, shards);
}

std::vector<BlockSpan> split_into_spans(std::span<const PartPlan::Block> blocks,
                                        int64_t span_bytes) {
  std::vector<BlockSpan> spans;
  int64_t end = 0;
  for (const PartPlan::Block& block : blocks) {
    int64_t offset = round_up(end, block.size == kBlockBytes ? kDirectAlignment : kCacheLine);
    if (spans.empty() || offset + block.size > spans.back().offset + span_bytes) {
      offset = align_up(end);
      spans.push_back({offset, 0, {&block, 1}});
    }
    end = offset + block.size;
    BlockSpan& span = spans.back();
    span.size = align_up(end) - span.offset;
    span.blocks = {span.blocks.data(), &block + 1};
    span.offsets.push_back(offset - span.offset);
  }
  return spans;
}

}  // namespace ckpt
