#include "manager/resume.h"

#include <messages_generated.h>

#include <algorithm>
#include <ranges>
#include <set>

#include "base/strings.h"
#include "base/throw_error.h"
#include "checkpoint/nan_scan.h"
#include "ckpt/formats/open.h"
#include "formats/native/step_paths.h"
#include "manager/external_checkpoints.h"
#include "planning/index/tables.h"
#include "state/names.h"

namespace ckpt {
namespace {

using Messages = std::vector<std::string>;
using EntryKind = StepDirectory::EntryKind;

// How many times restore_latest() starts over because a running job deleted the step being read.
constexpr int kMaxRetryCount = 20;

// Runs `compute` on rank 0, and returns its result on all ranks.
std::string broadcast_result(Coordinator& coordinator,
                             const std::function<std::string()>& compute) {
  return coordinator.exchange({}, [&](const Messages&) { return Messages{compute()}; });
}

// Runs `check` and ignores read errors. The NaN check must not fail a completed restore, as it
// would if a running job deleted the step, or if an excluded tensor were corrupt.
void run_ignoring_read_errors(const std::function<void()>& check) {
  try {
    check();
  } catch (const Error& error) {
    using enum ErrorCode;
    const ErrorCode code = error.code();
    if (code != kDamaged && code != kNotFound && code != kChanged && code != kIo) throw;
  }
}

std::string format_nan_hint(StepDirectory& directory, int64_t step,
                            const ProgressCallback& on_progress) {
  std::string hint = "No earlier step is known to be free of NaN.";
  run_ignoring_read_errors([&] {
    for (const int64_t earlier :
         list_saved_steps(directory.storage(), directory.path()) | std::views::reverse) {
      if (earlier >= step || !directory.is_nan_free(earlier, on_progress)) continue;
      hint = fmt::format(
          "The newest earlier step without NaN is step {0}; to roll back to it, call the "
          "Manager's restore(state, {0}).",
          earlier);
      return;
    }
  });
  return hint;
}

void warn_if_step_has_nan(const ResumeContext& context, int64_t step) {
  const auto& [directory, group, coordinator, restorer] = context;
  const ProgressCallback on_progress = coordinator.make_progress_callback();
  const Path path = get_step_path(directory.path(), step);
  std::string nan_parameter;
  const bool needs_scan =
      !broadcast_result(coordinator, [&] {
         std::optional<StepInfo> info;
         run_ignoring_read_errors([&] { info = directory.read_metadata(step).info; });
         if (info) nan_parameter = info->nan_parameter;
         return info ? "" : "scan";
       }).empty();
  if (needs_scan) {
    run_ignoring_read_errors([&] {
      nan_parameter =
          find_nan_parameter(*open(path, directory.storage()), on_progress, group.rank, group.size);
    });
  }
  const std::string warning = coordinator.exchange(nan_parameter, [&](const Messages& names) {
    const std::string& name = *std::ranges::max_element(names);
    return Messages{
        name.empty()
            ? ""
            : fmt::format("restored step {} from {}, but its parameter {} contains NaN. {}", step,
                          quote_string(path.native()), format_entry_name(name),
                          format_nan_hint(directory, step, on_progress))};
  });
  if (!warning.empty()) group.log(warning);
}

// Tries the steps from the newest to the oldest. Ranks fall back only if all of them saw
// corruption.
class LatestStepRestorer {
 public:
  explicit LatestStepRestorer(const ResumeContext& context)
      : context_(context), directory_(context.directory), coordinator_(context.coordinator) {}

  ResumeResult restore_latest() {
    std::vector<int64_t> steps = list_steps();
    for (int retry_count = 0; !steps.empty();) {
      const int64_t step = steps.back();
      steps.pop_back();
      const EntryKind kind = classify_entry(step);
      if (kind == EntryKind::kUserFiles) continue;
      const std::optional<Error> error = try_restore(step, kind);
      if (!error) return {step, !corrupt_steps_.empty() && !quarantine_corrupt_steps(step)};
      last_failure_ = {step, error->what()};
      // A job that is training in this directory may have saved a newer step and deleted this one.
      std::vector<int64_t> current_steps = list_steps();
      if (!current_steps.empty() && current_steps.back() > step &&
          !std::ranges::binary_search(current_steps, step)) {
        if (++retry_count > kMaxRetryCount) {
          throw_error(
              ErrorCode::kChanged,
              "restore_latest failed: another process deleted the newest step in {} during the "
              "read, more than {} times. Increase `keep` in the Manager of that process.",
              quote_string(directory_.path().native()), kMaxRetryCount);
        }
        steps = std::move(current_steps);
        corrupt_steps_.clear();
        continue;
      }
      if (error->code() != ErrorCode::kDamaged) throw Error(*error);
      corrupt_steps_.push_back(last_failure_);
    }
    if (!corrupt_steps_.empty()) {
      throw_error(
          ErrorCode::kDamaged,
          "every step in {} is corrupt. To start a new run, move that directory. Step {}: {}",
          quote_string(directory_.path().native()), corrupt_steps_[0].step,
          corrupt_steps_[0].message);
    }
    broadcast_result(coordinator_, [&] {
      reject_external_checkpoints(directory_.storage(), directory_.path(), context_.group.log);
      return "";
    });
    return {};
  }

 private:
  struct StepFailure {
    int64_t step = 0;
    std::string message;
  };

  std::vector<int64_t> list_steps() {
    const std::string reply = broadcast_result(coordinator_, [&] {
      directory_.validate_path();
      const std::vector<int64_t> steps = list_step_entries(directory_.storage(), directory_.path());
      Builder builder;
      return finish_buffer(builder, fb::CreateStepListDirect(builder, &steps));
    });
    return read_numbers(get_verified_root<fb::StepList>(reply).steps());
  }

  EntryKind classify_entry(int64_t step) {
    return static_cast<EntryKind>(std::stoi(broadcast_result(coordinator_, [&] {
      const EntryKind kind = directory_.classify_entry(step);
      if (kind == EntryKind::kUserFiles) {
        context_.group.log(
            fmt::format("{} is not a checkpoint, so restore_latest() skips it.",
                        quote_string(get_step_path(directory_.path(), step).native())));
      }
      return std::to_string(static_cast<int>(kind));
    })));
  }

  // Returns an error that is specific to `step`, and throws any other.
  std::optional<Error> try_restore(int64_t step, EntryKind kind) {
    const Path path = get_step_path(directory_.path(), step);
    if (kind == EntryKind::kMissingManifest) {
      return Error(ErrorCode::kDamaged,
                   quote_string((path / kManifestName).native()) + " is missing.");
    }
    try {
      context_.restorer(path, context_.group,
                        [&](const RestoreReport& report) { check_report(report); });
      return std::nullopt;
    } catch (const Error& error) {
      using enum ErrorCode;
      const ErrorCode code = error.code();
      if (code == kDamaged || code == kNotFound || code == kChanged) return error;
      throw;
    }
  }

  // A failed attempt may have overwritten any entry in its plan, so this one must restore them all.
  void check_report(const RestoreReport& report) {
    std::vector<std::string> stale_names;
    std::ranges::copy_if(
        report.missing, std::back_inserter(stale_names),
        [&](const std::string& name) { return overwritten_names_.contains(name); });
    if (!stale_names.empty()) {
      throw_error(
          ErrorCode::kMismatch,
          "step {} could not be read completely and may have overwritten {}, which the fallback "
          "step lacks. Move that step out of the directory, and restart. {}",
          last_failure_.step, format_names(stale_names), last_failure_.message);
    }
    overwritten_names_.insert(report.restored.begin(), report.restored.end());
  }

  // Runs only after a successful restore, because a directory without steps looks like a new run.
  // Returns false if a step could not be renamed, as in a read-only directory.
  bool quarantine_corrupt_steps(int64_t restored_step) {
    const std::string reply = broadcast_result(coordinator_, [&] {
      bool are_all_moved = true;
      std::string text;
      for (const auto& [step, message] : corrupt_steps_) {
        try {
          text += fmt::format("step {} is DAMAGED, and was moved to {}: {} ", step,
                              quote_string(directory_.quarantine_step(step, "damaged").native()),
                              message);
        } catch (const Error& error) {
          are_all_moved = false;
          text += fmt::format("step {} is DAMAGED: {} It could not be moved: {} ", step, message,
                              error.what());
        }
      }
      return fmt::format("{:d}{}Step {} has been restored instead.", are_all_moved, text,
                         restored_step);
    });
    context_.group.log(reply.substr(1));
    return reply[0] == '1';
  }

  const ResumeContext& context_;
  StepDirectory& directory_;
  Coordinator& coordinator_;
  std::vector<StepFailure> corrupt_steps_;
  StepFailure last_failure_;
  std::set<std::string> overwritten_names_;
};

}  // namespace

ResumeResult restore_latest_step(const ResumeContext& context) {
  const ResumeResult result = LatestStepRestorer(context).restore_latest();
  if (result.step) warn_if_step_has_nan(context, *result.step);
  return result;
}

void restore_step(const ResumeContext& context, int64_t step) {
  context.restorer(get_step_path(context.directory.path(), step), context.group,
                   [](const RestoreReport&) {});
  warn_if_step_has_nan(context, step);
}

}  // namespace ckpt
