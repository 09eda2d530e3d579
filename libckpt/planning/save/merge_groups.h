#pragma once

#include <optional>
#include <span>

#include "ckpt/state/node.h"

namespace ckpt {

/// Merges the "param_groups" of ranks that have different parameters, such as pipeline stages.
/// Groups with the same index and options become one. Returns nullopt if a parameter has different
/// options on two ranks, or unless the `lists` are tensor-free groups of named parameters.
std::optional<Node> merge_groups(std::span<const Node* const> lists);

}  // namespace ckpt
