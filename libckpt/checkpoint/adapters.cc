#include "checkpoint/adapters.h"

#include <algorithm>
#include <utility>

#include "base/strings.h"
#include "base/throw_error.h"
#include "device/cuda/cuda_driver.h"

namespace ckpt {

bool has_overlapping_elements(const Dims& shape, const Dims& strides, int64_t element_size) {
  if (count_elements(shape) == 0) return false;
  std::vector<std::pair<int64_t, int64_t>> strides_and_extents;
  strides_and_extents.reserve(shape.size());
  for (size_t d = 0; d < shape.size(); ++d)
    strides_and_extents.emplace_back(strides.at(d), shape[d]);
  std::ranges::sort(strides_and_extents);
  int64_t span_size = element_size;
  for (const auto& [stride, extent] : strides_and_extents) {
    if (extent > 1 && stride < span_size) return true;
    span_size += stride * (extent - 1);
  }
  return false;
}

void check_shard(const Box& shard, const Dims& global_shape) {
  if (is_within_shape(shard, global_shape)) return;
  throw_error(ErrorCode::kInvalid,
              "a shard of shape {} at offset {} does not fit the global shape {}",
              format_shape(shard.shape), format_shape(shard.offset), format_shape(global_shape));
}

std::string normalize_generator_key(const std::string& key) {
  if (key == "random") return "python";
  if (key == "cpu") return "torch";
  return key == "torch.cuda" ? "cuda" : key;
}

std::vector<size_t> select_generator_states(size_t state_count, const std::vector<Device>& gpus) {
  const auto has_state = [&](Device gpu) { return std::cmp_less(gpu.index, state_count); };
  const bool is_by_ordinal = state_count > gpus.size() && std::ranges::all_of(gpus, has_state);
  std::vector<size_t> indices(std::min(state_count, gpus.size()));
  for (size_t i = 0; i < indices.size(); ++i) indices[i] = is_by_ordinal ? gpus[i].index : i;
  return indices;
}

std::optional<Device> choose_sending_device(std::optional<bool> share_reads, bool host_can_send,
                                            std::optional<Device> gpu) {
  if (share_reads == false) return std::nullopt;
  if (host_can_send) return Device::host();
  if (!gpu || share_reads == true) return gpu;
  // The process group's communicator is on the current GPU, and the state may be on another.
  return gpu == cuda::get_current_device() ? gpu : std::nullopt;
}

Seconds clamp_transport_timeout(Seconds timeout) {
  return std::min<Seconds>(timeout, std::chrono::years(1));
}

void throw_transport_error(int to, int from, const std::string& cause) {
  throw_error(
      ErrorCode::kInterrupted,
      "cannot receive checkpoint bytes from rank {} and send them to rank {}; one of them has "
      "probably exited or stalled: {}",
      from, to, cause);
}

}  // namespace ckpt
