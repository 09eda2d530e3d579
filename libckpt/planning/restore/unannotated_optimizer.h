// Optimizer state dicts that another tool saved, which do not record their parameters.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "planning/restore/match_optimizer.h"
#include "state/optimizer.h"

namespace ckpt {

/// Returns the index in `saved`, if any, for each parameter of `target`. Matches by the names in
/// the state dict, or by position if none matches. Throws kMismatch if positions are ambiguous.
std::vector<std::optional<size_t>> pair_unannotated_parameters(
    const MatchContext& context, const std::string& name,
    std::span<const OptimizerParameter> target, std::span<const OptimizerParameter> saved);

/// Returns the shape of a tensor in `state` that cannot belong to a parameter of `shape`, if any.
std::optional<Dims> find_mismatched_state_shape(const Source& source, const Node* state,
                                                const Dims& shape);

/// Converts the keys "state.<name>.<entry>" and "param_groups.<name>.<option>" of DCP's
/// `flatten_optimizer_state_dict` to a nested state dict. Returns nullopt for any other dict.
std::optional<Node> unflatten_optimizer(const Node& dict);

}  // namespace ckpt
