// The options `include` and `exclude` of a save.
#pragma once

#include "ckpt/distributed/coordinator.h"
#include "ckpt/state/state.h"
#include "planning/restore/name_rules.h"

namespace ckpt {

/// Removes the entries that `filter` omits from the tree, and clears the views of the tensors that
/// are then unreferenced. Annotates `state`, unless `filter` is empty.
GlobUsage filter_state(State& state, const NameFilter& filter);

/// Collective, unless `filter` is empty. Throws if the ranks have different filters, or if a glob
/// matched on no rank. `usage` is this rank's result of filter_state().
void check_filter_on_all_ranks(const NameFilter& filter, const GlobUsage& usage,
                               Coordinator& coordinator);

}  // namespace ckpt
