#include "formats/dcp/dcp_tree.h"

#include <algorithm>

#include "base/strings.h"
#include "state/names.h"
#include "state/optimizer.h"

namespace ckpt::torch_format {
namespace {

[[noreturn]] void throw_path_conflict(const DcpItem& item) {
  throw_parse_error(ErrorCode::kDamaged, "has conflicting values at the path of {}",
                    quote_string(item.name));
}

void make_keys_integers(Node& dict) {
  for (size_t i = 0; dict.kind == Kind::kDict && i < dict.children.size(); i += 2) {
    dict.children[i] = to_integer_key(dict.children[i]);
  }
}

// Restores integer keys, which DCP converts to strings. With string keys, PyTorch silently ignores
// an optimizer's state and a MultiStepLR's milestones.
void restore_integer_keys(Node& dict) {
  const auto has_position = [](const Node& group) {
    const Node* params = group.find(optimizer_key::kParams);
    return params != nullptr && !params->children.empty() && params->children[0].kind == Kind::kInt;
  };
  if (is_optimizer_dict(dict) &&
      std::ranges::any_of(dict.find(optimizer_key::kGroups)->children, has_position)) {
    make_keys_integers(*dict.find(optimizer_key::kState));
  }
  Node* milestones = dict.find("milestones");
  if (milestones != nullptr && milestones->kind == Kind::kDict && milestones->text.empty() &&
      dict.find("last_epoch") != nullptr) {
    make_keys_integers(*milestones);
    milestones->text = "Counter";
  }
}

}  // namespace

void DcpTree::insert(const DcpItem& item, Node value) {
  Node* node = &tree_;
  Level* level = &root_;
  for (const Node& key : item.path) {
    const Kind kind = key.kind == Kind::kInt ? Kind::kList : Kind::kDict;
    if (level->children.empty() && !level->is_value) node->kind = kind;
    if (node->kind != kind || level->is_value) throw_path_conflict(item);
    const auto [iterator, is_new] = level->children.try_emplace(key);
    level = &iterator->second;
    if (is_new && kind == Kind::kDict) level->child_index = node->add(key, {}).children.size() - 1;
    if (is_new && kind == Kind::kList) {
      level->child_index = std::min<int64_t>(key.number, INT32_MAX);
      const size_t size = std::max(node->children.size(), level->child_index + 1);
      allocation_limit_.charge((size - node->children.size()) * sizeof(Node));
      node->children.resize(size);
    }
    allocation_limit_.charge(is_new ? 4 * sizeof(Node) : 0);
    node = &node->children[level->child_index];
  }
  if (level->is_value || !level->children.empty()) throw_path_conflict(item);
  level->is_value = true;
  *node = std::move(value);
}

Node DcpTree::finish() {
  // DCP stores nothing for an empty dict, such as the state of plain SGD.
  for_each_node(Kind::kDict, tree_, [](Node& dict) {
    const Node* groups = dict.find(optimizer_key::kGroups);
    if (groups != nullptr && groups->kind == Kind::kList && !is_optimizer_dict(dict)) {
      dict.children.insert(dict.children.begin(),
                           {Node::string(optimizer_key::kState), Node::dict()});
    }
    restore_integer_keys(dict);
  });
  allocation_limit_.charge_for_names(tree_);
  return std::move(tree_);
}

}  // namespace ckpt::torch_format
