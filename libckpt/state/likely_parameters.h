#pragma once

#include <span>
#include <string>
#include <unordered_map>

#include "ckpt/state/source.h"
#include "state/optimizer.h"

namespace ckpt {

/// An unannotated optimizer state dict does not identify its parameters. Returns a map from each
/// parameter's `state_name` to the best-matching tensor name: by name if the dict has names, else
/// by shape and order. This heuristic only chooses devices, and is never used to restore values.
std::unordered_map<std::string, std::string> infer_optimizer_parameters(
    const Source& source, std::span<const NamedTensor> tensors,
    std::span<const OptimizerView> optimizers);

}  // namespace ckpt
