#include "formats/torch/writers.h"

#include <algorithm>

#include "formats/rank_buffers.h"
#include "state/by_key.h"
#include "state/replica_buffers.h"

namespace ckpt::torch_format {
namespace {

bool contains_role(const Source& source, const Node& node, std::initializer_list<Role> roles) {
  bool found = false;
  for_each_node(Kind::kTensor, node, [&](const Node& leaf) {
    found = found || std::ranges::contains(roles, source.tensor(leaf.number).role);
  });
  return found;
}

bool is_declared_per_rank(const Node& node) {
  return node.is_object(tag::kPerRank) || node.is_object(tag::kRng);
}

Node convert_node(const Source& source, const Node& node, bool first_rank_suffices) {
  if (node.kind == Kind::kObject) {
    return convert_node(
        source, node.children[0],
        !is_declared_per_rank(node) && (first_rank_suffices || node.is_object(tag::kModule)));
  }
  if (node.kind == Kind::kByRank && node.children.size() == 1) {
    return convert_node(source, node.children[0], first_rank_suffices);
  }
  if (node.kind == Kind::kByRank && first_rank_suffices &&
      std::ranges::none_of(node.children, is_declared_per_rank) &&
      (node.children[0].kind == Kind::kRecord ||  // A pickled module, whose buffers differ.
       !contains_role(source, node, {Role::kParameter, Role::kOptimizerState}))) {
    return convert_node(source, get_first_rank_value(node), true);
  }
  Node result = node.kind == Kind::kByRank ? Node::list() : node.copy_without_children();
  result.children.reserve(node.children.size());
  const bool is_replicated = is_replicated_dict(node);
  for (size_t i = 0; i < node.children.size(); ++i) {
    const Node& child = node.children[i];
    if (child.kind != Kind::kAttribute) {
      result.children.push_back(convert_node(
          source, child, first_rank_suffices || is_rank_buffer(source, child, is_replicated)));
    } else if (node.kind != Kind::kDict || i % 2 == 1) {
      result.children.emplace_back();
    } else if (++i; child.text == "_metadata" && node.text == "OrderedDict") {
      result.add(child, convert_node(source, node.children[i], true));
    }
  }
  return result;
}

void rename_keys(Node& dict, const Node* new_keys) {
  if (new_keys == nullptr || new_keys->kind != Kind::kDict || dict.kind != Kind::kDict) return;
  NodeKeyMap<const Node*> by_old_key;
  for (size_t i = 0; i < new_keys->children.size(); i += 2) {
    const Node& new_key = new_keys->children[i + 1];
    if (new_key.kind == Kind::kString) by_old_key[&new_keys->children[i]] = &new_key;
  }
  for (size_t i = 0; i < dict.children.size(); i += 2) {
    const auto iterator = by_old_key.find(&dict.children[i]);
    if (iterator != by_old_key.end()) dict.children[i] = *iterator->second;
  }
}

// libckpt's Lightning strategies save keys without the levels of wrappers such as torch.compile's,
// and list the original keys, which upstream Lightning needs for the same module.
void restore_wrapped_keys(Node& checkpoint) {
  const Node list_key = Node::string("libckpt_wrapped_keys");
  const Node* wrapped_keys = checkpoint.find(list_key);
  if (wrapped_keys == nullptr) return;
  if (Node* state_dict = checkpoint.find("state_dict")) {
    rename_keys(*state_dict, wrapped_keys->find("entries"));
    if (Node* versions = state_dict->find(Node::attribute("_metadata"))) {
      rename_keys(*versions, wrapped_keys->find("modules"));
    }
  }
  erase_entry(checkpoint, list_key);
}

}  // namespace

Node make_upstream_tree(const Source& source) {
  const bool is_lightning =
      source.tree().unwrap_objects().find("pytorch-lightning_version") != nullptr;
  Node tree = convert_node(source, source.tree(), is_lightning);
  if (is_lightning) restore_wrapped_keys(tree);
  return tree;
}

}  // namespace ckpt::torch_format
