// Moves the shards of tensors to the ranks that write them, in bounded memory.
#pragma once

#include <functional>
#include <map>
#include <span>
#include <vector>

#include "ckpt/distributed/coordinator.h"
#include "ckpt/state/state.h"
#include "distributed/transport.h"

namespace ckpt {

/// A rank's stream is the row-major bytes of the tensors that it writes, concatenated.
struct Redistribution {
  struct StreamTensor {
    TensorId id = 0;
    int element_size = 1;
    Dims shape;
  };

  struct ShardLocation {
    int rank = 0;
    Box box;
  };

  std::vector<std::vector<StreamTensor>> tensors_by_rank;  ///< The stream of each rank.
  /// For each tensor of this rank's stream, the shards that cover it exactly.
  std::map<TensorId, std::vector<ShardLocation>> locations;
  /// The shards that any rank's `locations` may assign to this rank.
  std::map<TensorId, std::vector<View>> local_shards;
  Streams device_streams;
  /// The most that a rank receives in one round. It allocates up to four times as much.
  int64_t window_bytes = 32 << 20;
};

/// Fills `buffer` from byte `offset` of this rank's stream, and blocks until those bytes arrive.
/// Each byte must be read exactly once. Calls may be concurrent, but one for every earlier byte
/// must be certain to start.
using StreamReader = std::function<void(int64_t offset, std::span<std::byte> buffer)>;

/// Reads all of this rank's stream.
using StreamConsumer =
    std::function<void(const StreamReader& read_stream, const ProgressCallback& on_progress)>;

/// Collective. Exchanges shards on the calling thread while `consume` runs on another. `transport`
/// may be null for a single rank.
void redistribute_shards(Redistribution plan, const StreamConsumer& consume, Transport* transport,
                         Coordinator& coordinator);

}  // namespace ckpt
