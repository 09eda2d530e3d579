#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "manager/failure_channel.h"
#include "manager/step_directory.h"

namespace ckpt {

inline constexpr int64_t kNoStep = -1;

/// The state of a Manager that its background save uses. The save may outlive the Manager.
struct RunState {
  StepDirectory directory;
  /// If set, the next save renames all later steps.
  std::atomic<int64_t> rollback_step = kNoStep;
  /// The step that this rank last saved or restored.
  std::atomic<int64_t> last_step = kNoStep;
};

/// The hooks that a Manager adds to one save, in the order in which they run.
struct StepSave {
  /// On rank 0. Renames the steps after the rollback step: all of them, or only `step`.
  void quarantine_later_steps(bool is_own_step_only) const;

  /// On all ranks. Sends the result of this rank's NaN scan to rank 0.
  void exchange_nan_parameters(Coordinator& coordinator, const std::string& local_name);

  /// On rank 0. Throws if the step may not be overwritten, and sets `manifest.step_info`. Keeps a
  /// copy of a step without NaN that a step with NaN replaces.
  void prepare_commit(Manifest& manifest);

  /// On rank 0, after the commit. Logs errors instead of throwing them.
  void apply_retention() const;

  /// On all ranks.
  void record_success() const;

  std::shared_ptr<RunState> run;
  std::shared_ptr<FailureChannel> channel;
  int64_t step;
  Retention retention;
  RemovalLog log;
  std::string nan_parameter{};
  ProgressCallback on_progress{};
  bool is_overwrite = false;
};

}  // namespace ckpt
