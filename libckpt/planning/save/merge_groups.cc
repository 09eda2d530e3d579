#include "planning/save/merge_groups.h"

#include <map>
#include <utility>

#include "state/optimizer.h"

namespace ckpt {
namespace {

namespace key = optimizer_key;

Node strip_parameters(Node group) {
  for (const std::string_view list : {key::kParams, key::kParamNames}) {
    if (Node* members = group.find(list)) members->children.clear();
  }
  return group;
}

}  // namespace

std::optional<Node> merge_groups(std::span<const Node* const> lists) {
  Node merged = Node::list();
  std::map<std::pair<size_t, Node>, size_t> group_indices;
  std::map<Node, size_t> members;
  for (const Node* list : lists) {
    if (list->kind != Kind::kList || !is_plain(*list)) return std::nullopt;
    for (size_t index = 0; index < list->children.size(); ++index) {
      const Node& group = list->children[index];
      const Node* params = group.find(key::kParams);
      const Node* names = group.find(key::kParamNames);
      if (params == nullptr) return std::nullopt;
      const auto [group_index, inserted] =
          group_indices.try_emplace({index, strip_parameters(group)}, group_indices.size());
      if (inserted) merged.children.push_back(group_index->first.second);
      Node& merged_group = merged.children[group_index->second];
      for (size_t i = 0; i < params->children.size(); ++i) {
        const Node& parameter = params->children[i];
        const auto [member, is_new] = members.try_emplace(parameter, group_index->second);
        if (parameter.kind != Kind::kString || member->second != group_index->second)
          return std::nullopt;
        if (is_new) merged_group.find(key::kParams)->children.push_back(parameter);
        if (is_new && names != nullptr && i < names->children.size()) {
          merged_group.find(key::kParamNames)->children.push_back(names->children[i]);
        }
      }
    }
  }
  return merged;
}

}  // namespace ckpt
