#include "state/replica_buffers.h"

#include <algorithm>
#include <array>

namespace ckpt {

bool is_buffer_entry(const Node& key, Role role) {
  if (role != Role::kPlain) return role == Role::kBuffer;
  constexpr std::array<std::string_view, 4> kNames = {"running_mean", "running_var",
                                                      "num_batches_tracked", "_extra_state"};
  return std::ranges::contains(kNames, std::string_view(key.text).substr(key.text.rfind('.') + 1));
}

bool is_replicated_dict(const Node& dict) {
  return dict.find(Node::attribute(kReplicatedAttribute)) != nullptr;
}

const Node& get_first_rank_value(const Node& by_rank) {
  static const Node none;
  const auto first = std::ranges::find_if(
      by_rank.children, [](const Node& value) { return value.kind != Kind::kNone; });
  return first != by_rank.children.end() ? *first : none;
}

void select_first_rank_buffers(Node& tree) {
  const bool is_replicated = is_replicated_dict(tree);
  for (Node& child : tree.children) {
    if (is_replicated && child.kind == Kind::kByRank) child = Node(get_first_rank_value(child));
    if (!child.children.empty()) select_first_rank_buffers(child);
  }
}

}  // namespace ckpt
