#include "ckpt/state/node.h"

#include <algorithm>
#include <tuple>

namespace ckpt {

Node Node::object(std::string_view type, Node state) {
  Node node{Kind::kObject, 0, std::string(type)};
  node.children.push_back(std::move(state));
  return node;
}

const Node& Node::unwrap_objects() const {
  return kind == Kind::kObject ? children[0].unwrap_objects() : *this;
}

Node& Node::add(Node key, Node value) {
  children.push_back(std::move(key));
  children.push_back(std::move(value));
  return *this;
}

const Node* Node::find(const Node& key) const {
  for (size_t i = 0; kind == Kind::kDict && i < children.size(); i += 2) {
    if (children[i] == key) return &children[i + 1];
  }
  return nullptr;
}

Node* Node::find(const Node& key) { return const_cast<Node*>(std::as_const(*this).find(key)); }

bool Node::operator==(const Node& other) const = default;

bool Node::operator<(const Node& other) const {
  if (kind != other.kind || number != other.number) {
    return std::tie(kind, number) < std::tie(other.kind, other.number);
  }
  if (const int order = text.compare(other.text); order != 0) return order < 0;
  const auto [left, right] =
      std::mismatch(children.begin(), children.end(), other.children.begin(), other.children.end());
  return right != other.children.end() && (left == children.end() || *left < *right);
}

bool is_plain(const Node& node) {
  return node.kind != Kind::kTensor && node.kind != Kind::kObject && node.kind != Kind::kByRank &&
         std::all_of(node.children.begin(), node.children.end(), is_plain);
}

}  // namespace ckpt
