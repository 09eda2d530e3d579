#pragma once

#include <string>

#include "ckpt/state/node.h"

namespace ckpt {

/// One side of an optimizer comparison.
struct OptimizerSample {
  const Node& state_dict;
  const Node& group;
  const Node* parameter_state = nullptr;  ///< Of one parameter in `group`, if it has any.
};

/// Throws kMismatch, naming both classes, if the optimizer `name` was saved from another algorithm
/// than the target's. A state dict that records no class is identified by its options and state.
void check_optimizer_class(const std::string& name, const OptimizerSample& saved,
                           const OptimizerSample& target);

}  // namespace ckpt
