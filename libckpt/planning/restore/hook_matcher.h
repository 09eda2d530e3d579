// Matches the entries of modules that have load hooks.
#pragma once

#include <set>
#include <span>
#include <string>
#include <unordered_map>

#include "planning/restore/module_attributes.h"
#include "planning/restore/target.h"
#include "state/names.h"

namespace ckpt {

class HookMatcher {
 public:
  /// All arguments must outlive this. See plan_restore() for `hook_inputs`.
  HookMatcher(const Source& source, const State& state, const MatchOptions& options,
              const std::set<std::string>& hook_inputs, Targets& targets, NameRules& rules,
              Extractor& extractor, RestorePlan& plan);

  /// Must be called for each target module, once its entries are in `targets`.
  void add_module(const std::string& name, std::span<const Child> entries);

  /// Must be called for each saved dict.
  void collect_versions(const Node& saved, const std::string& name) {
    versions_.collect(saved, name);
  }

  /// Binds a saved entry that has no target. Returns false unless a hook would receive it.
  bool bind_entry(const Node& saved, const std::string& saved_name, const std::string& target_name);

  /// Sets `is_indirect` on the entries whose saved values the hooks of the module `name` need.
  /// Returns false if the module has hooks but no saved entry.
  bool choose_indirect_entries(const std::string& name, std::span<const Child> entries);

  /// Adds the attributes for the load_state_dict() call of the module `name` to `update`.
  void add_load_attributes(Node& update, const std::string& name, std::span<const Child> entries);

  /// Returns true if a hook must rename `saved_name` to `target_name`.
  [[nodiscard]] bool is_renamed(const std::string& saved_name,
                                const std::string& target_name) const;

  /// Whether a hook may resize the target entry.
  [[nodiscard]] bool may_resize(const std::string& target_name) const;

 private:
  struct Module {
    LoadHooks hooks;
    bool has_unknown_entries = false;
    bool validates_by_loading = false;
  };

  bool needs_conversion(const Target& entry, const std::string& name);

  const Source& source_;
  const State& state_;
  const MatchOptions& options_;
  const std::set<std::string>& hook_inputs_;
  Targets& targets_;
  NameRules& rules_;
  Extractor& extractor_;
  RestorePlan& plan_;
  std::unordered_map<std::string, Module> modules_;  // The modules that have hooks, by name.
  std::set<std::string> unknown_names_;              // Saved, with no target, and under a hook.
  ModuleAttribute versions_{module_key::kMetadata, rules_, extractor_};
};

}  // namespace ckpt
