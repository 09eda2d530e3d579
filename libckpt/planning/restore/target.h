// One entry of a target state while it is matched with a checkpoint.
#pragma once

#include <string>
#include <unordered_map>

#include "planning/restore/extractor.h"
#include "planning/restore/load_hooks.h"

namespace ckpt {

struct Target {
  enum class Type { kContainer, kTensor, kOptimizer, kValue };

  Type type = Type::kValue;
  const Node* node = nullptr;   ///< The target's node, without PerRank wrappers.
  const Node* saved = nullptr;  ///< Null until bound.
  std::string saved_name{};
  bool skipped = false;
  bool is_filled_by_tie = false;
  HookKind hook = HookKind::kNone;  ///< For a module's entry.
  bool is_indirect = false;         ///< Read into a new tensor, which load_state_dict() copies.
  bool is_absent = false;           ///< Not in the checkpoint; a hook may supply it.
  /// Saved values that a target dict lacks, or that a module's hook may accept.
  Node additions = Node::dict();

  /// Returns how to restore a per-rank value into this entry if the rank count has changed.
  [[nodiscard]] Extractor::Fallback get_fallback(const State& state) const {
    using enum Extractor::Fallback;
    if (node->is_object(tag::kRng)) return kSavedRanksOnly;
    const bool is_buffer =
        node->is_object(tag::kUnsetBuffer) ||
        (type == Type::kTensor && state.tensors[node->number].info.role == Role::kBuffer);
    return is_buffer ? kRank0 : kReject;
  }
};

/// By full name.
using Targets = std::unordered_map<std::string, Target>;

inline bool has_attribute(const Node& dict, std::string_view name) {
  return dict.find(Node::attribute(name)) != nullptr;
}

/// A tensor subclass is saved as a dict of its inner tensors. Returns the key of the one that has
/// the subclass's own shape and dtype, and that can therefore fill any tensor, or null.
inline const Node* find_primary_key(const Node& saved) { return saved.find("__primary__"); }

}  // namespace ckpt
