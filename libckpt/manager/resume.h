// The collective restores of a Manager. Each call of `restorer` is a separate operation, nested in
// the one of `coordinator`, so that all ranks make the same decision after it.
#pragma once

#include "manager/step_directory.h"

namespace ckpt {

struct ResumeContext {
  StepDirectory& directory;
  const Group& group;
  Coordinator& coordinator;
  const Manager::Restorer& restorer;
};

struct ResumeResult {
  std::optional<int64_t> step{};
  /// Whether newer, corrupt steps remain because they could not be renamed.
  bool has_newer_steps = false;
};

/// Restores the newest step that is not corrupt, and renames the newer ones to "step-N.damaged".
ResumeResult restore_latest_step(const ResumeContext& context);

/// Restores exactly `step`.
void restore_step(const ResumeContext& context, int64_t step);

}  // namespace ckpt
