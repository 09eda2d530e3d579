// The final check of a restore plan: no saved value is dropped without being reported.
#pragma once

#include <string>

#include "planning/restore/extractor.h"

namespace ckpt {

/// Throws kMismatch unless each leaf of `saved`, or an ancestor of it, is in `plan.used`,
/// `plan.consumed`, or the report's `skipped` or `unexpected`.
void check_saved_leaves(const Node& saved, const RestorePlan& plan, Extractor& extractor);

/// Throws kMismatch for the saved or target leaf `name`, which is neither restored nor reported.
[[noreturn]] void throw_unaccounted(const std::string& name);

}  // namespace ckpt
