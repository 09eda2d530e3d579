#include "checkpoint/load.h"

#include "base/caller.h"
#include "base/throw_error.h"
#include "device/cuda/cuda_driver.h"
#include "distributed/launch/launch.h"
#include "state/replica_buffers.h"

namespace ckpt {

Device get_current_device() { return cuda::get_current_device().value_or(Device::host()); }

Device get_local_gpu() {
  cuda::get_driver();
  if (const std::optional<Device> current = cuda::get_current_device()) return *current;
  const int count = cuda::get_device_count();
  if (count == 1) return {0};
  const std::optional<int> rank = get_launcher_local_rank();
  if (rank && *rank < count) return {*rank};
  throw_error(
      ErrorCode::kDevice,
      "cannot tell which GPU is \"local\": this process sees {}, none is current, and {}. Call {} "
      "first, or name a GPU such as \"cuda:0\".",
      count, rank ? fmt::format("its local rank is {}", *rank) : "no launcher gave a local rank",
      select_for_caller({.cpp = "cudaSetDevice()", .python = "torch.cuda.set_device()"}));
}

LoadPlan plan_load(Source& source, const DeviceMap& map) {
  LoadPlan plan = map_devices(source, map, {cuda::get_device_count, get_local_gpu});
  select_first_rank_buffers(plan.tree);
  return plan;
}

}  // namespace ckpt
