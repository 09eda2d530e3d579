// The code that a target module's load_state_dict() runs besides copying tensors. It may rename,
// resize or convert entries, so it decides whether the entries under its prefix match.
#pragma once

#include <string_view>
#include <unordered_map>

#include "ckpt/state/node.h"

namespace ckpt {

/// Ordered by increasing constraints on the restore, so that the greatest kind takes precedence.
enum class HookKind {
  kNone,
  kUpgrade,    ///< Handles mismatched entries only. Matching ones are filled in place.
  kObserver,   ///< Reads the module after its entries have been copied.
  kTransform,  ///< Gets the saved values before they are copied, and may change them.
};

/// Attributes of a module's state dict, and of the update that a restore plans for it. Each comment
/// starts with the dicts that have the attribute: the target's, the saved one or the update.
namespace module_key {
/// Target: a dict from key prefixes ("" or "a.b.") to HookKind values.
inline constexpr std::string_view kHooks = "load_hooks";
/// Target and update: present if only a call of load_state_dict() shows whether the entries match.
/// The adapter then makes that call before any other change, and can roll it back.
inline constexpr std::string_view kValidateByLoading = "validate_by_loading";
/// Saved and update: a dict from submodule names to their versions.
inline constexpr std::string_view kMetadata = "_metadata";
/// Saved: a dict whose keys are the buffers that were None.
inline constexpr std::string_view kUnsetBuffers = "unset_buffers";
/// Update: present if a submodule without a saved version defaults to the target's version.
inline constexpr std::string_view kDefaultToTargetVersions = "default_to_target_versions";
/// Update: the keys that the checkpoint lacks and that a hook may supply.
inline constexpr std::string_view kAbsent = "absent";
}  // namespace module_key

class LoadHooks {
 public:
  /// `state_dict` is a target module's, and must outlive this.
  explicit LoadHooks(const Node& state_dict);

  /// Returns the greatest kind among the hooks that receive the entry `key`.
  [[nodiscard]] HookKind find_kind(std::string_view key) const;

  [[nodiscard]] HookKind get_max_kind() const { return max_kind_; }

 private:
  HookKind max_kind_ = HookKind::kNone;
  std::unordered_map<std::string_view, HookKind> by_prefix_;
};

}  // namespace ckpt
