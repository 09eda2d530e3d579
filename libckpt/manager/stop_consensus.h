#pragma once

#include <optional>
#include <string>
#include <utility>

#include "ckpt/distributed/coordinator.h"

namespace ckpt {

/// Lets unsynchronized ranks agree on the index of the call in which all of them stop. Until a rank
/// requests a stop, a call takes one round trip to the store and waits for no other rank.
class StopConsensus {
 public:
  /// `key_prefix` must be the same on all ranks, and unused by any earlier run on the same store.
  StopConsensus(Group group, std::string key_prefix)
      : group_(std::move(group)), key_prefix_(std::move(key_prefix)) {}

  /// Counts one call, and returns whether all ranks stop in it. Once true, it stays true.
  bool cast_vote(bool is_stop_requested);

 private:
  int64_t agree_on_stop_index();

  Group group_;
  std::string key_prefix_;
  int64_t call_index_ = 0;
  std::optional<int64_t> stop_index_;
};

}  // namespace ckpt
