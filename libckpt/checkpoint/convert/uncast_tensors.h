#pragma once

#include <set>

#include "ckpt/state/source.h"

namespace ckpt {

/// The tensors of `tree` that keep their dtype in a conversion with a `dtype`: optimizer and
/// scheduler state, step counters, NumPy arrays, and the members of pickled objects, whose pickles
/// name their dtypes. Per-rank values must be inline.
std::set<TensorId> find_uncast_tensors(const Source& source, const Node& tree);

}  // namespace ckpt
