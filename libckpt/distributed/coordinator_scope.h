#pragma once

#include "base/cancellation.h"
#include "ckpt/distributed/coordinator.h"

namespace ckpt {

/// Returns a scope in which storage requests end on an interrupt, on another rank's failure, and at
/// the operation's timeout. `coordinator` must outlive it.
inline CancellationScope make_cancellation_scope(Coordinator& coordinator) {
  return {[&coordinator] { coordinator.on_progress(0); }, coordinator.timeout()};
}

}  // namespace ckpt
