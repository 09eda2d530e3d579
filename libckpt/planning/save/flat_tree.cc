#include "planning/save/flat_tree.h"

#include "planning/index/page.h"
#include "state/optimizer.h"

namespace ckpt {
namespace {

// A larger tensor-free dict is compared as one unit, to keep the messages small.
constexpr size_t kMaxPlainEntries = 1024;

bool is_unit(const Node& node) {
  switch (node.kind) {
    case Kind::kDict:
      return node.children.size() > 2 * kMaxPlainEntries && is_plain(node);
    case Kind::kList:
      return is_plain(node);
    case Kind::kObject:
      return node.is_object(tag::kPerRank) || node.is_object(tag::kRng);
    default:
      return true;
  }
}

}  // namespace

FlatTree::FlatTree(const Node& tree) { add(tree, is_unit(tree)); }

void FlatTree::add(const Node& node, bool unit) {
  const size_t index = entries_.size();
  entries_.push_back({&node, unit});
  const size_t step = node.kind == Kind::kDict ? 2 : 1;
  // An optimizer's groups are one unit, even if a learning rate is a tensor.
  const Node* groups = is_optimizer_dict(node) ? node.find(optimizer_key::kGroups) : nullptr;
  for (size_t i = step - 1; !unit && i < node.children.size(); i += step) {
    const Node& child = node.children[i];
    // Metadata of parameters and submodules is merged entry by entry, regardless of its size.
    const bool is_metadata =
        step == 2 && node.children[i - 1].kind == Kind::kAttribute && child.kind == Kind::kDict;
    add(child, &child == groups || (!is_metadata && is_unit(child)));
  }
  entries_[index].end = entries_.size();
}

std::vector<size_t> FlatTree::children(size_t index) const {
  std::vector<size_t> indices;
  for (size_t child = index + 1; child < entries_[index].end; child = entries_[child].end) {
    indices.push_back(child);
  }
  return indices;
}

Digest FlatTree::signature(std::span<const Tensor> tensors) const {
  Node summary = Node::list();
  std::vector<Node>& fields = summary.children;
  for (const Entry& entry : entries_) {
    const Node& node = *entry.node;
    if (entry.is_unit && node.kind != Kind::kObject) {
      fields.emplace_back();
      for_each_node(Kind::kTensor, node, [&](const Node& leaf) {
        const Tensor& tensor = tensors[leaf.number];
        fields.push_back(leaf);
        fields.push_back(Node::string(tensor.info.dtype.name));
        fields.push_back({Kind::kBool, tensor.sharded});
        for (const int64_t extent : tensor.info.shape) fields.push_back(Node::integer(extent));
      });
      fields.push_back({Kind::kBool, node.kind == Kind::kTensor});
      continue;
    }
    fields.push_back(Node::integer(static_cast<int64_t>(node.kind)));
    fields.push_back(Node::string(node.text));
    fields.push_back(Node::integer(std::ssize(node.children)));
    for (size_t i = 0; node.kind == Kind::kDict && i < node.children.size(); i += 2) {
      fields.push_back(node.children[i]);
    }
  }
  return compute_digest(encode_tree(summary));
}

}  // namespace ckpt
