// Restoring into tensors of another dtype, in bounded memory.
#pragma once

#include <string>

#include "checkpoint/restore_driver.h"

namespace ckpt {

/// Throws kMismatch if converting `value`, an element of the tensor `name`, to `dtype` overflows.
void check_cast_value(double value, const DType& dtype, const std::string& name);

/// check_cast_value() for all elements of the plan's casts. Reads, on the host, only the tensors
/// whose saved dtype has a greater range than the target's.
void check_cast_ranges(Restore& restore, const Source& source, const State& target);

/// Reads the plan's casts into a staging buffer on each target's device, and has `adapter` convert
/// them there.
void apply_casts(Restore& restore, const Source& source, const State& target,
                 RestoreAdapter& adapter);

}  // namespace ckpt
