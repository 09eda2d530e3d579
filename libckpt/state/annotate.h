#pragma once

#include <string>
#include <vector>

#include "ckpt/state/state.h"
#include "state/optimizer.h"

namespace ckpt {

/// The names of one tensor in a state, excluding optimizers' references to it.
struct TensorNames {
  std::vector<std::string> full;  ///< "model/h.0.weight". Names in modules come first.
  std::string owner;              ///< The module that contains `full[0]`, or else its parent.
  bool in_module = false;
};

/// Returns the names of each tensor, indexed by TensorId.
std::vector<TensorNames> list_tensor_names(const State& state);

/// Returns the key for the optimizer state of `parameter`: its name within its module, or its full
/// name if `with_owner`. Falls back to its entry in the group's "param_names", then to its index.
Node get_visible_name(const OptimizerParameter& parameter, const TensorNames& names,
                      bool with_owner);

/// Prepares `state` for saving: keys optimizer state by parameter name, and marks which tensors are
/// optimizer state, replicated or host-only.
void annotate(State& state);

}  // namespace ckpt
