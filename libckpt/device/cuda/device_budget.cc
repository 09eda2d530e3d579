#include "device/cuda/device_budget.h"

#include <algorithm>
#include <map>

#include "base/per_process.h"
#include "device/cuda/cuda_driver.h"
#include "device/device_library.h"

namespace ckpt {
namespace {

// This share of the GPU's memory is left for what the allocator does not see, such as NCCL.
constexpr double kMarginFraction = 0.05;
// A training step needs at least this much more than the state, for gradients and activations.
constexpr double kMinStepRatio = 1.25;
// The share of the spare memory that is used if the peak is too low to include a training step.
constexpr double kUnknownPeakFraction = 0.125;

int64_t scale_bytes(int64_t bytes, double factor) {
  return static_cast<int64_t>(static_cast<double>(bytes) * factor);
}

}  // namespace

/// The allocator's peak includes earlier snapshots. This record is what separates them from it.
struct DeviceBudget::History {
  int64_t training_peak = 0;
  int64_t cached_bytes =
      0;  ///< Reserved for the snapshot stream, while `release_count` is current.
  std::optional<int64_t> release_count;
};

DeviceBudget::DeviceBudget(const CudaStream& stream)
    : stream_(stream), history_(get_process_singleton<std::map<Device, History>>()[stream.device]) {
  DeviceLibrary* library = get_device_library();
  const auto usage = library != nullptr ? library->get_usage(stream.device) : std::nullopt;
  if (!usage) return;
  if (!usage->release_count || usage->release_count != history_.release_count) {
    history_.cached_bytes = 0;
  }
  history_.release_count = usage->release_count;
  const int64_t peak = history_.training_peak =
      std::max(history_.training_peak, usage->peak_reserved - history_.cached_bytes);

  size_t free_bytes = 0;
  size_t total_bytes = 0;
  cuda::check(cuda::get_driver().cuMemGetInfo(&free_bytes, &total_bytes), "query", stream.device);
  const auto total = static_cast<int64_t>(total_bytes);
  const int64_t capacity = std::min(static_cast<int64_t>(free_bytes) + usage->reserved,
                                    scale_bytes(total, usage->max_fraction));
  limit_bytes_ = capacity - peak - scale_bytes(total, kMarginFraction);
  if (peak < scale_bytes(usage->allocated, kMinStepRatio)) {
    limit_bytes_ = scale_bytes(limit_bytes_, kUnknownPeakFraction);
  }
}

std::shared_ptr<std::byte> DeviceBudget::allocate(int64_t size) {
  if (allocated_bytes_ + size > limit_bytes_) return nullptr;
  std::shared_ptr<std::byte> memory = get_device_library()->allocate(size, stream_);
  if (memory) allocated_bytes_ += size;
  history_.cached_bytes = std::max(history_.cached_bytes, allocated_bytes_);
  return memory;
}

}  // namespace ckpt
