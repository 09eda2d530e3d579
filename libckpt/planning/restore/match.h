// Matches a checkpoint to a target state by name. Reads no tensor data and modifies nothing.
#pragma once

#include <set>
#include <string>
#include <utility>
#include <vector>

#include "ckpt/planning/options.h"
#include "ckpt/state/source.h"

namespace ckpt {

/// A saved tensor for which an adapter must provide memory.
struct TensorAllocation {
  TensorId saved = 0;
  std::string name;
  Device device;               ///< The device to allocate it on.
  TensorId like = -1;          ///< A target tensor whose strides and sharding it takes, or -1.
  TensorId into = -1;          ///< A target tensor to use instead of allocating, or -1.
  TensorId parameter = -1;     ///< For optimizer state: its target parameter.
  std::string presentation{};  ///< The type to load it as: the `text` of the saved node.
  bool is_temporary = false;   ///< It will be copied into a target, so any device is acceptable.
};

/// A tree whose tensor nodes index `allocations`. Tied tensors share one allocation.
struct LoadPlan {
  Node tree;
  std::vector<TensorAllocation> allocations;
};

/// An in-place copy from a saved tensor to a target tensor.
struct TensorCopy {
  TensorId saved = 0;
  TensorId target = 0;
  std::string name;
};

/// The steps that make a target state equal to a saved one.
struct RestorePlan {
  /// Mirrors the target tree: a tag::kUpdate dict for a container or module, an index-keyed state
  /// dict for an optimizer, and the new value for anything else. Omits `copies` and `casts`.
  LoadPlan changes;
  std::vector<TensorCopy> copies;
  std::vector<TensorCopy> casts;  ///< Copies between different dtypes, which the adapter converts.
  /// Tensors of `changes` that a module's load_state_dict() copies into targets of the same shape.
  std::vector<TensorCopy> indirect_copies;
  RestoreReport report;

  /// Pairs of saved tensors that have the same target tensor, and so must be equal.
  std::vector<std::pair<TensorCopy, TensorCopy>> must_be_equal;
  /// The saved names that this rank used. No rank reports them, or names below them, as unexpected.
  std::vector<std::string> used;
  /// Saved names that this rank has handled. Other ranks may find unexpected names below them.
  std::vector<std::string> consumed;
  /// The names in `report.unexpected` that a load hook of a target module may accept.
  std::vector<std::string> hook_candidates;
};

/// Throws kMismatch for differences that no option permits, such as another shape. Missing and
/// unexpected names are only listed in the report. `hook_inputs` are the `hook_candidates` of an
/// earlier call that are to be passed to their modules.
RestorePlan plan_restore(Source& source, const State& target, const MatchOptions& options, int rank,
                         int rank_count, const std::set<std::string>& hook_inputs = {});

}  // namespace ckpt
