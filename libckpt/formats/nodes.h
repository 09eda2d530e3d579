// Node helpers for external formats, whose trees hold each rank's values inline.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "base/caller.h"
#include "ckpt/state/source.h"
#include "state/by_key.h"

namespace ckpt {

/// The maximum rank count that a file may declare.
inline constexpr int kMaxSavedRanks = 1 << 20;

/// The inline placeholder for a rank that saved no value. All writers but the native one treat it
/// as None.
inline const Node kNoValue{Kind::kNone, 1};

/// Returns the end of an error message that suggests omitting an entry from a conversion.
inline std::string_view get_exclude_hint() {
  return select_for_caller(
      {.cpp = "exclude it", .python = "remove it from the state", .cli = "omit it with --exclude"});
}

/// A source whose kByRank nodes have their values as children.
class InlineSource : public Source {
  const Node* find_stored_value(int64_t /*slot*/, int /*rank*/, const std::string& /*name*/) final {
    return nullptr;
  }
};

inline Node make_record_node(std::string_view type, std::vector<Node> parts) {
  return {Kind::kRecord, 0, std::string(type), std::move(parts)};
}

inline Node make_tuple_node(std::vector<Node> items) {
  return {Kind::kList, 0, "tuple", std::move(items)};
}

/// A tuple of integers.
inline Node make_shape_node(std::span<const int64_t> shape) {
  Node node = make_tuple_node({});
  for (const int64_t extent : shape) node.children.push_back(Node::integer(extent));
  return node;
}

/// Reverses make_shape_node().
inline Dims to_dims(const Node& shape) {
  Dims dims;
  for (const Node& extent : shape.children) dims.push_back(extent.number);
  return dims;
}

/// Whether `node` is a pickled object: a record of its class name, its pickle and its extracted
/// members.
inline bool is_pickled(const Node& node) {
  return node.kind == Kind::kRecord && node.text == tag::kPickle && node.children.size() == 3;
}

}  // namespace ckpt
