// A module that libckpt saved has canonical names. A raw state dict has the levels that wrappers
// added, and its format may have nested the dotted keys or flattened the levels above them.
#pragma once

#include <map>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "ckpt/state/source.h"
#include "planning/restore/name_rules.h"

namespace ckpt {

/// The entry of a raw state dict that matches an entry of a target module.
struct SavedEntry {
  std::string name;
  int64_t target_index = 0;  ///< The index among the target module's entries.
  int64_t saved_index = 0;   ///< The index in the saved module, or -1 if the format lost the order.
};

struct StateDicts {
  std::unordered_map<std::string, SavedEntry> by_target_name;
  /// The non-parameter members of pickled modules that match no target entry.
  std::unordered_set<std::string> unused_members;
};

/// The node of each target module, by name.
using TargetModules = std::map<std::string, const Node*>;

/// Matches the entries of the raw state dicts in `saved` to those of the target `modules`, and adds
/// an alias to `rules` for each name that differs. Throws kMismatch if a match is ambiguous.
StateDicts match_state_dicts(const Source& source, const Node& saved, const TargetModules& modules,
                             NameRules& rules);

}  // namespace ckpt
