#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace ckpt {

/// The numeric values are stored in checkpoints.
enum class Kind : uint8_t {
  kNone = 0,        ///< In memory, `number` 1 marks a rank that has no value in a kByRank.
  kBool = 1,        ///< `number`.
  kInt = 2,         ///< `number`.
  kFloat = 3,       ///< `number` holds a double's bits.
  kString = 4,      ///< `text`, in UTF-8.
  kBytes = 5,       ///< `text`.
  kTensor = 6,      ///< `number` is a TensorId; `text` names the type to load it as.
  kList = 7,        ///< `children`; `text` names the container type, such as "tuple".
  kDict = 8,        ///< `children` are key, value, key, value; `text` names the container type.
  kRecord = 9,      ///< One indivisible value of type `text`, built from `children`.
  kObject = 10,     ///< The state (one child) of an object whose type tag is `text`.
  kAttribute = 11,  ///< A dict key for the metadata entry `text`. It has no user-visible name.
  kByRank = 12,     ///< One value per rank: `children`, or else slot `number` of the rank's page.
};

/// The values of Node::text that the core interprets.
namespace tag {
inline constexpr std::string_view kModule = "module";
inline constexpr std::string_view kOptimizer = "optimizer";
inline constexpr std::string_view kStateful = "stateful";
inline constexpr std::string_view kRng = "rng";
inline constexpr std::string_view kPerRank = "per_rank";
/// Only in a target state: a module buffer that is None and may be absent from a checkpoint.
inline constexpr std::string_view kUnsetBuffer = "unset_buffer";
/// Only in a target state: a second reference to an object. Nothing is read for it.
inline constexpr std::string_view kReference = "reference";
/// A record of a class name, a pickle, and a list or dict of the values that it refers to.
inline constexpr std::string_view kPickle = "pickle";
/// A dict attribute: the keys of each rank, if the ranks had different keys.
inline constexpr std::string_view kKeys = "keys";
/// Only in a restore plan: a dict from the keys or indices of a target container to its changes.
inline constexpr std::string_view kUpdate = "update";
}  // namespace tag

/// The maximum nesting depth of a tree.
inline constexpr int kMaxDepth = 256;

/// A tree of non-tensor values and references to tensors.
struct Node {
  Kind kind = Kind::kNone;
  int64_t number = 0;
  std::string text{};
  std::vector<Node> children{};

  static Node integer(int64_t value) { return {Kind::kInt, value}; }
  static Node string(std::string_view value) { return {Kind::kString, 0, std::string(value)}; }
  static Node tensor(int64_t id) { return {Kind::kTensor, id}; }
  static Node attribute(std::string_view name) { return {Kind::kAttribute, 0, std::string(name)}; }
  static Node dict(std::string_view type = {}) { return {Kind::kDict, 0, std::string(type)}; }
  static Node list(std::vector<Node> items = {}) { return {Kind::kList, 0, {}, std::move(items)}; }
  static Node object(std::string_view type, Node state);

  [[nodiscard]] bool is_object(std::string_view type) const {
    return kind == Kind::kObject && text == type;
  }

  /// Returns this node without its children.
  [[nodiscard]] Node copy_without_children() const { return {kind, number, text}; }

  /// Returns the first node below any kObject wrappers.
  [[nodiscard]] const Node& unwrap_objects() const;

  /// Appends an entry to a dict.
  Node& add(Node key, Node value);

  /// Returns the value for `key`, or null if there is none or this is not a dict.
  [[nodiscard]] const Node* find(const Node& key) const;
  [[nodiscard]] Node* find(const Node& key);
  [[nodiscard]] const Node* find(std::string_view key) const { return find(string(key)); }
  [[nodiscard]] Node* find(std::string_view key) { return find(string(key)); }

  bool operator==(const Node& other) const;
  bool operator<(const Node& other) const;
};

/// Returns true if the tree contains no tensor, object or per-rank value.
bool is_plain(const Node& node);

/// Calls `visit` on every node of `kind`, in pre-order.
template <class NodeType, class Visit>
void for_each_node(Kind kind, NodeType& node, const Visit& visit) {
  if (node.kind == kind) visit(node);
  for (NodeType& child : node.children) for_each_node(kind, child, visit);
}

}  // namespace ckpt
