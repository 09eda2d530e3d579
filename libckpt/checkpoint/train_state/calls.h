// The parts of the TrainState calls that the Manager also uses.
#pragma once

#include "ckpt/checkpoint/calls.h"
#include "distributed/transport.h"

namespace ckpt {

SaveInput capture_state(const TrainState& state, bool overlap);

/// Returns null if the ranks cannot send to each other, or `share_reads` is false.
std::unique_ptr<Transport> make_transport(const Group& group, std::optional<bool> share_reads,
                                          Device local_device);

/// Like restore(), but calls `check` with the report before modifying any value.
RestoreReport restore_state(const TrainState& state, const Path& path, const Group& group,
                            MatchOptions options, std::optional<bool> share_reads,
                            const std::function<void(const RestoreReport&)>& check = {},
                            Storage& storage = get_default_storage());

}  // namespace ckpt
