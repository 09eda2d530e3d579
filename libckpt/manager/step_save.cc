#include "manager/step_save.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/strings.h"
#include "formats/native/step_paths.h"
#include "state/names.h"

namespace ckpt {

void StepSave::quarantine_later_steps(bool is_own_step_only) const {
  const int64_t rollback_step = run->rollback_step;
  if (rollback_step == kNoStep) return;
  StepDirectory& directory = run->directory;
  for (const int64_t later : list_step_entries(directory.storage(), directory.path())) {
    if (later <= rollback_step || (is_own_step_only && later != step) ||
        directory.classify_entry(later) == StepDirectory::EntryKind::kUserFiles) {
      continue;
    }
    log.warning(fmt::format(
        "the run was rolled back to step {}, so step {} was moved to {}.", rollback_step, later,
        quote_string(directory.quarantine_step(later, "rolled-back").native())));
  }
}

void StepSave::exchange_nan_parameters(Coordinator& coordinator, const std::string& local_name) {
  on_progress = coordinator.make_progress_callback();
  channel->connect(coordinator, local_name, [&](const std::vector<std::string>& names) {
    nan_parameter = std::ranges::max(names);
  });
}

void StepSave::prepare_commit(Manifest& manifest) {
  // Checked again, because another job may have saved this step during the write.
  is_overwrite = run->directory.check_overwrite(step);
  if (is_overwrite && !nan_parameter.empty() &&
      (run->directory.is_foreign_checkpoint(step) ||
       run->directory.is_nan_free(step, on_progress))) {
    // Copied rather than renamed, because this save's files are staged in the step's directory.
    log.warning(
        fmt::format("the new step {} contains NaN, so the step that it replaces was copied to {}.",
                    step, quote_string(run->directory.copy_step(step, "before-nan").native())));
  }
  quarantine_later_steps(/*is_own_step_only=*/false);
  manifest.step_info = {nan_parameter, retention.best, retention.mode == Retention::Mode::kMax};
  run->directory.record_write(step, manifest.id);
}

void StepSave::apply_retention() const {
  const std::string path = quote_string(get_step_path(run->directory.path(), step).native());
  try {
    if (is_overwrite) log.info(fmt::format("replaced {}.", path));
    if (!nan_parameter.empty()) {
      log.warning(fmt::format("saved {}, but its parameter {} contains NaN.", path,
                              format_entry_name(nan_parameter)));
    }
    run->directory.apply_retention(retention, step, log, on_progress);
  } catch (const std::exception& error) {
    log.warning(fmt::format("step {} is saved, but old files remain until a later save: {}", step,
                            error.what()));
  }
}

void StepSave::record_success() const {
  run->rollback_step = kNoStep;
  run->last_step = step;
}

}  // namespace ckpt
