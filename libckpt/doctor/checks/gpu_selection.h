// Selects this rank's GPU, without initializing CUDA in this process or opening a GPU.
#pragma once

#include <vector>

#include "doctor/clock.h"
#include "doctor/launch_info.h"
#include "doctor/messages.h"

namespace ckpt::doctor {

/// Options::device, parsed.
struct DeviceRequest {
  enum Kind { kAuto, kCpu, kGpu };

  Kind kind = kAuto;
  std::optional<int> index{};
};

/// Throws kInvalid for an unknown device name.
DeviceRequest parse_device(const std::string& device);

/// Returns the visible GPUs, or nullopt if the driver has not responded by `deadline`.
std::optional<GpuList> list_gpus(Time deadline, const std::function<void()>& interrupt);

struct GpuSelection {
  Gpu gpu{};
  bool unknown = false;  ///< Several GPUs are visible and no variable selects one.
  std::vector<Finding> findings{};
  std::string text{};
};

GpuSelection select_gpu(const LaunchInfo& launch, DeviceRequest request, const GpuList& list);

}  // namespace ckpt::doctor
