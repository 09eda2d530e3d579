// Detects NaN in the parameters of a state or checkpoint. The parameters are the tensors with
// Role::kParameter, and those with Role::kPlain (as in a plain state dict) that are neither
// scalars, such as a loss, nor optimizer state.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ckpt/state/source.h"

namespace ckpt {

/// One shard of a parameter.
struct ParameterView {
  TensorId id = 0;
  DType dtype;
  View view;
};

/// Returns this rank's shards of the parameters whose dtype can represent NaN.
std::vector<ParameterView> list_parameter_views(const State& state);

/// Returns the first parameter in `views` that contains NaN. The views may be strided or on a GPU.
std::optional<TensorId> find_nan(std::span<const ParameterView> views, const Streams& streams,
                                 const ProgressCallback& on_progress, size_t max_worker_count);

/// Returns `name`, or a placeholder if it is empty, because an empty result means "no NaN". Only a
/// state that is a single tensor has an empty name.
inline std::string to_nonempty_name(const std::string& name) { return name.empty() ? "/" : name; }

/// Returns the name of a parameter of `source` that contains NaN, or an empty string. Reads
/// only the tensors whose id modulo `rank_count` is `rank`, in batches of bounded size.
std::string find_nan_parameter(Source& source, const ProgressCallback& on_progress, int rank = 0,
                               int rank_count = 1);

}  // namespace ckpt
