#pragma once

#include <functional>
#include <unordered_map>

#include "planning/restore/match.h"

namespace ckpt {

/// Queries for this process's GPUs. They are called only if a rule refers to a GPU.
struct GpuQueries {
  std::function<int()> get_count;
  std::function<Device()> get_local;
};

/// Returns the entire checkpoint, with per-rank values inline and a device for each tensor.
/// Optimizer state follows its parameter, and host-only tensors stay on the host. Throws for a
/// malformed rule, a name glob that matches nothing, and a GPU that does not exist.
LoadPlan map_devices(Source& source, const DeviceMap& map, const GpuQueries& gpus);

/// Returns the new device tag of each tensor that a rule matches. It does not query this machine's
/// GPUs, so the targets "local" and "meta" are errors.
std::unordered_map<TensorId, Device> remap_devices(Source& source, const DeviceMap& map);

}  // namespace ckpt
