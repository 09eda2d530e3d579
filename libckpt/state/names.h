// A name is the path of a node: its levels joined with '/'. The root's name is empty.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "ckpt/state/node.h"

namespace ckpt {

/// Returns the name level for a dict key. It is never empty and contains no '/'.
std::string format_key_name(const Node& key);

/// Reverses format_key_name() on each level of `name`, and joins the levels with '.'.
std::string to_dotted_name(std::string_view name);

/// Parses a decimal string key as an integer, since DCP converts all keys to strings. Returns any
/// other key unchanged.
Node to_integer_key(const Node& key);

std::string join(std::string_view parent, std::string_view level);

/// join() with format_key_name().
std::string format_child_name(std::string_view parent, const Node& key);

/// Formats `name` for a message. The root is formatted as "the state".
std::string format_entry_name(std::string_view name);

struct Child {
  std::string name;
  const Node* value = nullptr;
  const Node* key = nullptr;  ///< Null except in a dict.
  size_t index = 0;           ///< The index of `value` in the parent's children.

  /// Returns the dict key or the list index.
  [[nodiscard]] Node subscript() const {
    return key != nullptr ? *key : Node::integer(static_cast<int64_t>(index));
  }
};

/// Returns the dict of values that were extracted from a pickled object of an external format, or
/// null for any other node.
const Node* get_named_members(const Node& node);

/// Returns the children of `node`, whose name is `name`, with unique names. Attributes are omitted.
/// The state of an object, and the named members of a pickled object, have the object's name.
std::vector<Child> list_named_children(const Node& node, const std::string& name);

}  // namespace ckpt
