#pragma once

#include <memory>

#include "device/cuda/cuda_streams.h"
#include "device/device_backend.h"

namespace ckpt {

/// A backend whose copies run on `stream`. They are not ordered after work on any other stream. Its
/// destructor waits for the copies that have started, and drops the others.
std::unique_ptr<DeviceBackend> make_cuda_backend(SharedStream& stream, WaitMode wait_mode);

}  // namespace ckpt
