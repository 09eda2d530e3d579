#include "planning/save/rank_summary.h"

#include <algorithm>
#include <set>

#include "base/throw_error.h"
#include "planning/index/page.h"
#include "state/names.h"

namespace ckpt {
namespace {

bool is_sharded(const Node& node, const State& state) {
  return node.kind == Kind::kTensor && state.tensors[node.number].sharded;
}

bool is_compared(const FlatTree::Entry& entry, const State& state) {
  return entry.is_unit && entry.node->kind != Kind::kObject && !is_sharded(*entry.node, state);
}

void list_subtree_shards(size_t index, const std::string& name, const State& state,
                         const FlatTree& flat_tree, ShardListing& listing) {
  const Node& node = *flat_tree[index].node;
  if (is_sharded(node, state)) {
    const Tensor& tensor = state.tensors[node.number];
    listing.entries.push_back({static_cast<int64_t>(index), node.number, name, tensor.info});
    listing.numbers.insert(listing.numbers.end(),
                           {tensor.info.device().index, std::ssize(tensor.views)});
    for (const View& view : tensor.views) Regions::append_box(listing.numbers, view.box);
  } else if (flat_tree[index].is_unit) {
    for_each_node(Kind::kTensor, node, [&](const Node& leaf) {
      if (!is_sharded(leaf, state)) return;
      throw_error(
          ErrorCode::kInvalid,
          "cannot save {}: a sharded tensor cannot be inside a PerRank or a pickled object. Keep "
          "it in a dict or a list.",
          format_entry_name(name));
    });
  } else {
    const std::vector<size_t> entries = flat_tree.children(index);
    for (const Child& child : list_named_children(node, name)) {
      list_subtree_shards(entries[node.kind == Kind::kDict ? child.index / 2 : child.index],
                          child.name, state, flat_tree, listing);
    }
  }
}

// Returns `unit` with each tensor ID replaced by the tensor's type, dtype, digest and shape.
Node replace_tensors_with_digests(const Node& unit, const State& state,
                                  const std::vector<Digest>& digests) {
  Node copy = unit;
  for_each_node(Kind::kTensor, copy, [&](Node& leaf) {
    const TensorInfo& info = state.tensors[leaf.number].info;
    const Digest& digest = digests[leaf.number];
    leaf = Node::list({Node::string(leaf.text), Node::string(info.dtype.name),
                       Node::integer(static_cast<int64_t>(digest.low)),
                       Node::integer(static_cast<int64_t>(digest.high))});
    for (const int64_t extent : info.shape) leaf.children.push_back(Node::integer(extent));
  });
  return copy;
}

}  // namespace

ShardListing list_shards(const State& state, const FlatTree& flat_tree) {
  ShardListing listing;
  if (std::ranges::any_of(state.tensors, &Tensor::sharded))
    list_subtree_shards(0, "", state, flat_tree, listing);
  return listing;
}

std::vector<TensorId> list_compared_tensors(const State& state, const FlatTree& flat_tree) {
  std::set<TensorId> ids;
  for (size_t i = 0; i < flat_tree.size(); ++i) {
    if (!is_compared(flat_tree[i], state)) continue;
    for_each_node(Kind::kTensor, *flat_tree[i].node,
                  [&](const Node& leaf) { ids.insert(leaf.number); });
  }
  return {ids.begin(), ids.end()};
}

RankSummary summarize_rank(const State& state, const FlatTree& flat_tree,
                           const std::optional<std::vector<Digest>>& digests, bool include_tree) {
  RankSummary summary;
  summary.units.resize(flat_tree.size());
  for (size_t i = 0; digests && i < flat_tree.size(); ++i) {
    if (!is_compared(flat_tree[i], state)) continue;
    const Node& node = *flat_tree[i].node;
    summary.units[i] = compute_digest(
        is_plain(node) ? encode_tree(node)
                       : encode_tree(replace_tensors_with_digests(node, state, *digests)));
  }
  for (const Tensor& tensor : state.tensors) summary.devices.push_back(tensor.info.device());
  if (include_tree) {
    summary.rank_tree = {{std::shared_ptr<void>(), &state.tree}, {}};
    summary.rank_tree->tensors.reserve(state.tensors.size());
    for (const Tensor& tensor : state.tensors) summary.rank_tree->tensors.push_back(tensor.info);
  }
  return summary;
}

}  // namespace ckpt
