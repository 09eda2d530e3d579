#pragma once

#include <functional>

#include "ckpt/checkpoint/save.h"
#include "planning/index/manifest.h"

namespace ckpt {

class SaveLeader;
struct PartPlan;

/// Callbacks at the stages of a save. Any may be empty, and one that throws fails the save.
struct SaveHooks {
  std::function<void()> on_arrival{};  ///< On rank 0, once all ranks have arrived.
  std::function<void(const State& state)> before_commit{};  ///< On each rank, once it has written.
  /// On rank 0, after all ranks have written and before the commit. It may set `step_info`.
  std::function<void(Manifest& manifest)> on_written{};
  /// On rank 0, when the checkpoint is durable and before any rank returns.
  std::function<void()> after_commit{};
  /// Allows saving into a directory that contains only user files, which are kept.
  bool allows_user_files = false;
};

/// Runs the planning rounds of a save of the annotated `state`, and returns this rank's writes.
PartPlan plan_rank_writes(const State& state, SaveLeader& leader, Coordinator& coordinator);

/// Like save(), but does not wait for a background save.
void run_save(State state, const Path& path, Coordinator& coordinator,
              const NativeSaveOptions& options, Storage& storage, const SaveHooks& hooks = {});

}  // namespace ckpt
