#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "planning/restore/extractor.h"
#include "planning/restore/hook_matcher.h"
#include "planning/restore/name_rules.h"
#include "planning/restore/state_dicts.h"
#include "state/annotate.h"

namespace ckpt {

/// The state that the matchers of one plan_restore() call share.
struct MatchContext {
  Source& source;
  const State& target;
  const std::vector<TensorNames>& names;
  const StateDicts& state_dicts;
  NameRules& rules;
  Extractor& extractor;
  RestorePlan& plan;
  const HookMatcher& hooks;
};

/// The keys of an optimizer's change, besides optimizer_key::kState and kGroups.
namespace optimizer_change_key {
/// By parameter: the shape to which a load hook must resize it to match its saved state.
inline constexpr std::string_view kRequiredShapes = "required_shapes";
/// By target group: its index among the saved groups, or None if it keeps the target's options.
inline constexpr std::string_view kSavedGroupIndices = "saved_group_indices";
inline constexpr std::string_view kSavedGroupCount = "saved_group_count";
/// The entries of kState that belong to no parameter. Those that only the target has are None.
inline constexpr std::string_view kGlobalState = "other_state";
/// The entries of the state dict other than kState and kGroups.
inline constexpr std::string_view kExtraEntries = "other";
}  // namespace optimizer_change_key

/// Returns the change for the optimizer `target`, keyed by its parameter indices. kState has an
/// entry for each matched parameter: its saved state, or None if it had none. kGroups has the
/// options of each group.
Node match_optimizer(const MatchContext& context, const Node& target,
                     const std::string& target_name, const Node& saved,
                     const std::string& saved_name);

}  // namespace ckpt
