#pragma once

#include "planning/restore/device_map.h"

namespace ckpt {

/// Returns the GPU of the thread's current driver context, or else the host. Initializes CUDA.
Device get_current_device();

/// Returns this process's GPU: that of the thread's current driver context, else the only visible
/// one, else the launcher's local rank. Initializes CUDA but creates no context. Throws kDevice if
/// none of these applies.
Device get_local_gpu();

/// Calls map_devices() with this machine's GPUs. An empty `map` does not initialize CUDA.
LoadPlan plan_load(Source& source, const DeviceMap& map);

}  // namespace ckpt
