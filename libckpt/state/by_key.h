#pragma once

#include <functional>
#include <string>
#include <unordered_map>

#include "ckpt/state/node.h"

namespace ckpt {

struct NodePointerHash {
  size_t operator()(const Node* key) const {
    size_t hash = std::hash<std::string>()(key->text) + static_cast<size_t>(key->number);
    for (const Node& child : key->children) hash = hash * 31 + (*this)(&child);
    return hash;
  }
};

struct NodePointerEqual {
  bool operator()(const Node* a, const Node* b) const { return *a == *b; }
};

/// A map from dict keys, compared by value. The keys must outlive it and must not be modified.
template <class Value>
using NodeKeyMap = std::unordered_map<const Node*, Value, NodePointerHash, NodePointerEqual>;

/// Removes `key` from `dict`, if present.
inline void erase_entry(Node& dict, const Node& key) {
  if (const Node* value = dict.find(key)) {
    const auto at = dict.children.begin() + (value - dict.children.data());
    dict.children.erase(at - 1, at + 1);
  }
}

}  // namespace ckpt
