// Target tensors that share memory must get equal saved values for the shared elements.
#pragma once

#include "planning/restore/match.h"

namespace ckpt {

/// Throws kMismatch if two saved tensors of `plan` differ in an element that is one memory location
/// in `target`. Reads only the tensors whose address ranges intersect, in bounded host memory.
void check_overlapping_targets(Source& source, const State& target, const RestorePlan& plan,
                               const ProgressCallback& on_progress);

}  // namespace ckpt
