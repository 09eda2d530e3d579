#include "planning/save/merge.h"

#include <algorithm>
#include <map>
#include <unordered_map>
#include <utility>

#include "base/throw_error.h"
#include "planning/save/flat_tree.h"
#include "planning/save/merge_groups.h"
#include "state/by_key.h"
#include "state/large_trees.h"
#include "state/names.h"
#include "state/optimizer.h"
#include "state/replica_buffers.h"

namespace ckpt {
namespace {

// Ranks with equal values of a per-rank tensor share one copy, unless that would add more than this
// many manifest entries per name.
constexpr size_t kMaxVariants = 64;

// The ranks that have the same signature.
struct RankClass {
  const RankTree* rank_tree;
  FlatTree flat_tree;
  std::vector<int> ranks;
};

// The position of the node being merged in the tree of one RankClass.
struct TreeCursor {
  const RankClass* rank_class;
  size_t entry;

  [[nodiscard]] const Node& node() const { return *rank_class->flat_tree[entry].node; }
  [[nodiscard]] bool is_unit() const { return rank_class->flat_tree[entry].is_unit; }
};

using TreeCursors = std::vector<TreeCursor>;

struct DigestHash {
  size_t operator()(const Digest& digest) const noexcept { return digest.low; }
};

class TreeMerger {
 public:
  TreeMerger(const std::vector<RankSummary>& summaries,
             const std::vector<int>& representative_ranks, const ShardPlan& shards)
      : summaries_(summaries), shards_(shards) {
    std::map<int, size_t> index;
    for (int rank = 0; rank < std::ssize(summaries); ++rank) {
      const auto [existing, inserted] =
          index.try_emplace(representative_ranks[rank], rank_classes_.size());
      if (inserted) {
        const RankTree& rank_tree = summaries[representative_ranks[rank]].rank_tree.value();
        rank_classes_.push_back({&rank_tree, FlatTree(*rank_tree.tree), {}});
      }
      rank_classes_[existing->second].ranks.push_back(rank);
    }
    merged_.values.resize(summaries.size());
    merged_.tensors.reserve(summaries[0].devices.size());
    ids_.reserve(summaries[0].devices.size());
  }

  MergedTree merge_roots() {
    TreeCursors roots;
    for (const RankClass& rank_class : rank_classes_) roots.push_back({&rank_class, 0});
    merged_.tree = merge_nodes(roots, "", KeyPolicy::kMayDiffer);
    return std::move(merged_);
  }

 private:
  /// Whether ranks may have different keys in a dict without making it a per-rank value.
  enum class KeyPolicy { kMayDiffer, kMayDifferIfNotPlain, kAlwaysMayDiffer, kMustAgree };

  Node merge_nodes(const TreeCursors& cursors, const std::string& name, KeyPolicy key_policy) {
    const Node& first = cursors[0].node();
    const auto all_of_cursors = [&](const auto& predicate) {
      return std::ranges::all_of(cursors, predicate);
    };
    if (all_of_cursors([](const TreeCursor& cursor) { return cursor.is_unit(); }))
      return merge_units(cursors, name);
    if (!all_of_cursors([&](const TreeCursor& cursor) {
          const Node& node = cursor.node();
          return !cursor.is_unit() && node.kind == first.kind && node.text == first.text &&
                 (node.kind == Kind::kDict || node.children.size() == first.children.size());
        })) {
      return keep_per_rank(cursors, name);
    }
    if (first.kind == Kind::kDict) return merge_dicts(cursors, name, key_policy);

    std::vector<TreeCursors> items(first.children.size());
    for (const TreeCursor& cursor : cursors) {
      size_t i = 0;
      for (const size_t entry : cursor.rank_class->flat_tree.children(cursor.entry)) {
        items[i++].push_back({cursor.rank_class, entry});
      }
    }
    KeyPolicy child_policy =
        key_policy == KeyPolicy::kMustAgree ? key_policy : KeyPolicy::kMayDifferIfNotPlain;
    if (first.is_object(tag::kModule)) child_policy = KeyPolicy::kAlwaysMayDiffer;
    if (first.is_object(tag::kStateful)) child_policy = KeyPolicy::kMustAgree;
    Node result = first.copy_without_children();
    for (const Child& child : list_named_children(first, name)) {
      result.children.push_back(merge_nodes(items[child.index], child.name, child_policy));
    }
    return result;
  }

  Node merge_dicts(const TreeCursors& cursors, const std::string& name, KeyPolicy key_policy) {
    NodeKeyMap<size_t> positions;
    std::vector<std::pair<const Node*, TreeCursors>> entries;
    entries.reserve(cursors[0].node().children.size() / 2);
    for (const TreeCursor& cursor : cursors) {
      const Node* key = cursor.node().children.data();
      for (const size_t entry : cursor.rank_class->flat_tree.children(cursor.entry)) {
        const size_t position = cursors.size() == 1
                                    ? entries.size()
                                    : positions.try_emplace(key, entries.size()).first->second;
        if (position == entries.size()) entries.emplace_back(key, TreeCursors{});
        entries[position].second.push_back({cursor.rank_class, entry});
        key += 2;
      }
    }
    const bool keys_differ = std::ranges::any_of(
        entries, [&](const auto& entry) { return entry.second.size() != cursors.size(); });
    const auto is_plain_node = [](const TreeCursor& cursor) { return is_plain(cursor.node()); };
    if (keys_differ &&
        (key_policy == KeyPolicy::kMustAgree || (key_policy == KeyPolicy::kMayDifferIfNotPlain &&
                                                 std::ranges::all_of(cursors, is_plain_node)))) {
      return keep_per_rank(cursors, name);
    }
    Node result = cursors[0].node().copy_without_children();
    result.children.reserve(2 * entries.size());
    size_t per_rank_count = 0;
    size_t per_rank_buffer_count = 0;
    for (const auto& [key, holders] : entries) {
      const KeyPolicy child_policy = key_policy == KeyPolicy::kMustAgree ? key_policy
                                     : key->kind == Kind::kAttribute
                                         ? KeyPolicy::kAlwaysMayDiffer
                                         : KeyPolicy::kMayDifferIfNotPlain;
      std::optional<Node> groups;
      if (key->text == optimizer_key::kGroups) groups = try_merge_groups(holders);
      result.add(*key, groups ? std::move(*groups)
                              : merge_nodes(holders, format_child_name(name, *key), child_policy));
      if (result.children.back().kind != Kind::kByRank || key->kind == Kind::kAttribute) continue;
      ++per_rank_count;
      if (is_buffer(*key, holders[0])) ++per_rank_buffer_count;
    }
    if (per_rank_count > 0 && per_rank_buffer_count == per_rank_count &&
        (key_policy == KeyPolicy::kAlwaysMayDiffer ||
         result.find(Node::attribute("_metadata")) != nullptr)) {
      result.add(Node::attribute(kReplicatedAttribute), {Kind::kBool, 1});
    }
    if (keys_differ && key_policy != KeyPolicy::kAlwaysMayDiffer) {
      result.add(Node::attribute(tag::kKeys), add_slot(cursors, /*keys_only=*/true));
    }
    return result;
  }

  // A value that is declared per-rank does not count as a buffer.
  static bool is_buffer(const Node& key, const TreeCursor& cursor) {
    const Node& node = cursor.node();
    const Role role = node.kind == Kind::kTensor
                          ? cursor.rank_class->rank_tree->tensors[node.number].role
                          : Role::kPlain;
    return node.kind != Kind::kObject && is_buffer_entry(key, role);
  }

  // Returns true if the unit is equal within each RankClass and, if `across_classes`, on all ranks.
  [[nodiscard]] bool are_units_equal(const TreeCursors& cursors, bool across_classes) const {
    return std::ranges::all_of(cursors, [&](const TreeCursor& cursor) {
      const TreeCursor& reference = across_classes ? cursors[0] : cursor;
      const Digest first = summaries_[reference.rank_class->ranks[0]].units[reference.entry];
      return std::ranges::all_of(cursor.rank_class->ranks, [&](int rank) {
        return summaries_[rank].units[cursor.entry] == first;
      });
    });
  }

  [[nodiscard]] std::optional<Node> try_merge_groups(const TreeCursors& cursors) const {
    if (cursors.size() == 1 || !are_units_equal(cursors, /*across_classes=*/false))
      return std::nullopt;
    std::vector<const Node*> lists;
    for (const TreeCursor& cursor : cursors) lists.push_back(&cursor.node());
    return merge_groups(lists);
  }

  Node merge_units(const TreeCursors& cursors, const std::string& name) {
    const auto is_sharded = [&](const TreeCursor& cursor) {
      return find_first_shard(cursor).has_value();
    };
    if (std::ranges::all_of(cursors, is_sharded)) {
      return {Kind::kTensor, find_first_shard(cursors[0]).value(), cursors[0].node().text};
    }
    const auto is_object_or_sharded = [&](const TreeCursor& cursor) {
      return cursor.node().kind == Kind::kObject || is_sharded(cursor);
    };
    if (std::ranges::none_of(cursors, is_object_or_sharded)) {
      if (are_units_equal(cursors, /*across_classes=*/true)) return add_shared_unit(cursors);
      add_shared_variants(cursors);
    }
    return keep_per_rank(cursors, name);
  }

  // Returns the ID of the first sharded tensor at or below `cursor`.
  [[nodiscard]] std::optional<TensorId> find_first_shard(const TreeCursor& cursor) const {
    const int representative = cursor.rank_class->ranks[0];
    const auto found = shards_.ids.lower_bound({representative, cursor.entry});
    const bool is_descendant =
        found != shards_.ids.end() &&
        found->first < std::pair(representative, cursor.rank_class->flat_tree[cursor.entry].end);
    return is_descendant ? std::optional(found->second) : std::nullopt;
  }

  // The unit is equal on all its holders, so its tensors correspond by index.
  Node add_shared_unit(const TreeCursors& cursors) {
    if (is_plain(cursors[0].node())) return copy_tree(cursors[0].node());
    std::vector<std::vector<TensorId>> local_ids(cursors.size());
    for (size_t i = 0; i < cursors.size(); ++i) {
      for_each_node(Kind::kTensor, cursors[i].node(),
                    [&](const Node& leaf) { local_ids[i].push_back(leaf.number); });
    }
    Node result = cursors[0].node();
    size_t tensor_index = 0;
    for_each_node(Kind::kTensor, result, [&](Node& leaf) {
      std::vector<Holder> holders;
      for (size_t i = 0; i < cursors.size(); ++i) {
        for (const int rank : cursors[i].rank_class->ranks) {
          holders.push_back({rank, static_cast<int32_t>(local_ids[i].at(tensor_index))});
        }
      }
      ++tensor_index;
      leaf.number =
          add_tensor(cursors[0].rank_class->rank_tree->tensors[leaf.number], std::move(holders));
    });
    return result;
  }

  void add_shared_variants(const TreeCursors& cursors) {
    std::map<Digest, std::pair<const TensorInfo*, std::vector<Holder>>> variants;
    for (const TreeCursor& cursor : cursors) {
      if (cursor.node().kind != Kind::kTensor) continue;
      for (const int rank : cursor.rank_class->ranks) {
        auto& [info, holders] = variants[summaries_[rank].units[cursor.entry]];
        info = &cursor.rank_class->rank_tree->tensors[cursor.node().number];
        holders.push_back({rank, static_cast<int32_t>(cursor.node().number)});
      }
    }
    std::erase_if(variants, [](const auto& variant) { return variant.second.second.size() == 1; });
    if (variants.size() > kMaxVariants) return;
    for (auto& [digest, variant] : variants) add_tensor(*variant.first, variant.second);
  }

  // Names with the same holders are tied, and get the same id.
  TensorId add_tensor(const TensorInfo& info, std::vector<Holder> holders) {
    if (rank_classes_.size() > 1) std::ranges::sort(holders, {}, &Holder::rank);
    const auto id = static_cast<int32_t>(shards_.tensors.size() + merged_.tensors.size());
    const auto [existing, inserted] =
        ids_.try_emplace(compute_digest(holders.data(), holders.size() * sizeof(Holder)), id);
    if (!inserted) return existing->second;
    std::vector<Device> devices;
    for (const Holder holder : holders) {
      const Device device = summaries_[holder.rank].devices[holder.tensor];
      if (!std::ranges::contains(devices, device)) devices.push_back(device);
    }
    merged_.tensors.push_back(
        {id, {info.dtype, info.shape, std::move(devices), info.role}, std::move(holders)});
    return id;
  }

  Node keep_per_rank(const TreeCursors& cursors, const std::string& name) {
    for (const TreeCursor& cursor : cursors) {
      if (!find_first_shard(cursor)) continue;
      throw_error(
          ErrorCode::kInvalid,
          "cannot save {}: it is or contains a shard on rank {}, but has another structure on "
          "another rank. Give it the same structure on all ranks.",
          format_entry_name(name), cursor.rank_class->ranks[0]);
    }
    return add_slot(cursors, /*keys_only=*/false);
  }

  Node add_slot(const TreeCursors& cursors, bool keys_only) {
    for (const TreeCursor& cursor : cursors) {
      for (const int rank : cursor.rank_class->ranks) {
        merged_.values[rank].push_back(
            {static_cast<int32_t>(cursor.entry), slot_count_, keys_only});
      }
    }
    return {Kind::kByRank, slot_count_++};
  }

  const std::vector<RankSummary>& summaries_;
  const ShardPlan& shards_;
  std::vector<RankClass> rank_classes_;
  std::unordered_map<Digest, TensorId, DigestHash> ids_;
  int32_t slot_count_ = 0;
  MergedTree merged_;
};

}  // namespace

MergedTree merge_trees(const std::vector<RankSummary>& summaries,
                       const std::vector<int>& representative_ranks, const ShardPlan& shards) {
  return TreeMerger(summaries, representative_ranks, shards).merge_roots();
}

}  // namespace ckpt
