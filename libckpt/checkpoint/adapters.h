// Logic that TrainState and the Python bindings share.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ckpt/distributed/coordinator.h"
#include "ckpt/state/state.h"
#include "ckpt/storage/storage.h"

namespace ckpt {

/// Returns true if elements may share memory, as after `expand`, so that they cannot be filled in
/// place. `element_size` is in the unit of `strides`.
bool has_overlapping_elements(const Dims& shape, const Dims& strides, int64_t element_size);

/// Throws kInvalid unless `shard` lies within `global_shape`.
void check_shard(const Box& shard, const Dims& global_shape);

/// Returns the key that libckpt's RNG uses for a generator that Lightning or Transformers saved as
/// `key`.
std::string normalize_generator_key(const std::string& key);

/// Returns the index of the state of each of `gpus` in a saved list of `state_count` GPU generator
/// states, for as many as have one. A list with more states than `gpus` is indexed by device
/// ordinal.
std::vector<size_t> select_generator_states(size_t state_count, const std::vector<Device>& gpus);

/// Returns the device from which a restore sends shared bytes, or nullopt not to send any. `gpu` is
/// this rank's GPU if its process group can send from it.
std::optional<Device> choose_sending_device(std::optional<bool> share_reads, bool host_can_send,
                                            std::optional<Device> gpu);

/// Separates a Transport's messages from those of the job.
inline constexpr int kTransportTag = 0x636B70;

/// Returns `timeout`, limited to the maximum that a process group accepts.
Seconds clamp_transport_timeout(Seconds timeout);

/// Throws kInterrupted for a Transport transfer that failed in the process group.
[[noreturn]] void throw_transport_error(int to, int from, const std::string& cause);

}  // namespace ckpt
