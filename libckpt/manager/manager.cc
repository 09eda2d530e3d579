#include "ckpt/manager/manager.h"

#include <algorithm>
#include <csignal>
#include <exception>
#include <ranges>
#include <utility>

#include "base/strings.h"
#include "base/throw_error.h"
#include "checkpoint/background_job.h"
#include "checkpoint/background_save.h"
#include "checkpoint/train_state/calls.h"
#include "distributed/coordinator_scope.h"
#include "formats/native/step_paths.h"
#include "manager/failure_channel.h"
#include "manager/resume.h"
#include "manager/step_save.h"
#include "manager/stop_consensus.h"
#include "manager/stop_signals.h"

namespace ckpt {
namespace {

void validate_metrics(const Metrics& metrics, const Retention& retention) {
  if (retention.best.empty() || metrics.empty() || metrics.contains(retention.best)) return;
  throw_error(
      ErrorCode::kInvalid,
      "best is {}, but the metrics are {}. For a step that lacks that metric, pass NaN for it, or "
      "no metrics.",
      quote_string(retention.best),
      format_names(metrics | std::views::keys | std::ranges::to<std::vector>()));
}

RemovalLog make_removal_log(const ManagerOptions& options) {
  return {options.log_info ? options.log_info : options.group.log, options.group.log};
}

}  // namespace

struct Manager::Impl {
  Impl(const Path& path, ManagerOptions manager_options, Storage& storage)
      : options(std::move(manager_options)),
        run(new RunState{StepDirectory(storage, resolve_path(path))}),
        directory(run->directory) {}

  ManagerOptions options;
  std::shared_ptr<RunState> run;
  StepDirectory& directory;
  std::shared_ptr<FailureChannel> channel = std::make_shared<FailureChannel>(options.group);
  std::shared_ptr<PendingSave::Job> last_save;  // Reset once its result has been reported.
  std::unique_ptr<StopSignals> signals;
  std::optional<StopConsensus> stop_consensus;
  bool is_stopping = false;
  bool is_used = false;  // Whether any method that waits or communicates has been called.
  const int initial_exception_count = std::uncaught_exceptions();
  RestoreReport report;

  [[nodiscard]] Restorer make_restorer(const TrainState& state,
                                       const MatchOptions& restore_options) {
    return
        [this, &state, &restore_options](const Path& path, const Group& group, const auto& check) {
          report = restore_state(state, path, group, restore_options, options.share_reads, check,
                                 directory.storage());
        };
  }

  // Returns a function that throws if another rank failed before starting this collective call.
  std::function<void()> begin_call() {
    is_used = true;
    return [channel = channel, check_peers = channel->begin_call()] { check_peers(); };
  }

  // Runs `run_rounds` as one collective operation.
  void run_collective(std::string_view verb, const std::function<void(Coordinator&)>& run_rounds) {
    Group group = options.group;
    group.interrupt = [this, check_peers = begin_call()] {
      if (options.group.interrupt) options.group.interrupt();
      check_peers();
    };
    const auto coordinator =
        create_coordinator(std::move(group), format_operation_name(verb, directory.path()));
    coordinator->run_or_abort([&] {
      const CancellationScope scope = make_cancellation_scope(*coordinator);
      channel->connect(*coordinator);
      run_rounds(*coordinator);
    });
    coordinator->finish();
  }

  // A restore that fails does not count as a read of the steps that it opened.
  void run_restore(std::string_view verb, const Restorer& restorer,
                   const std::function<void(const ResumeContext&)>& restore_steps) {
    wait_for_background_save();
    StepReads reads = get_step_reads(directory.path());
    try {
      run_collective(verb, [&](Coordinator& coordinator) {
        restore_steps({directory, options.group, coordinator, restorer});
      });
    } catch (...) {
      set_step_reads(directory.path(), std::move(reads));
      throw;
    }
  }

  // Returns the newest step that stays when `step` is saved. Throws if that is newer than `step`.
  [[nodiscard]] std::optional<int64_t> find_previous_step(int64_t step) const {
    if (step < 0) throw_error(ErrorCode::kInvalid, "the step is {}. Pass 0 or more.", step);
    directory.validate_path();
    directory.reject_symlink(step);
    std::vector<int64_t> steps = list_saved_steps(directory.storage(), directory.path());
    // restore_latest() would prefer a later step of another format to the one being saved.
    for (const int64_t other : list_step_entries(directory.storage(), directory.path())) {
      if (other > step && directory.is_foreign_checkpoint(other)) steps.push_back(other);
    }
    std::ranges::sort(steps);
    if (const int64_t rollback_step = run->rollback_step; rollback_step != kNoStep) {
      std::erase_if(steps, [&](int64_t other) { return other > rollback_step; });
    }
    if (steps.empty()) return std::nullopt;
    if (step >= steps.back()) return steps.back();
    throw_error(
        ErrorCode::kInvalid,
        "cannot save step {}: {} already has step {}. Resume with restore_latest(), roll back with "
        "restore(state, step), or use another directory for a new run.",
        step, quote_string(directory.path().native()), steps.back());
  }

  // Returns the stored metrics of `step`, so that saving it again with empty `metrics` does not
  // remove it from best-step retention.
  [[nodiscard]] Metrics read_existing_metrics(int64_t step) const {
    try {
      if (options.group.rank == 0) return directory.read_metadata(step).metrics;
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kDamaged) throw;
    }
    return {};
  }

  BackgroundWork prepare_save(int64_t step, std::optional<int64_t> previous_step,
                              const std::function<SaveInput()>& capture, const Metrics& metrics) {
    validate_metrics(metrics, options.retention);
    const bool is_leader = options.group.rank == 0;
    const bool is_rolled_back = run->rollback_step != kNoStep && step > run->rollback_step;
    if (is_leader && !is_rolled_back) directory.check_overwrite(step);
    const auto save = std::make_shared<StepSave>(run, channel, step, options.retention,
                                                 make_removal_log(options));
    return {
        .input = capture(),
        .options = {{.compress = options.compress,
                     .reuse_from = options.reuse && previous_step
                                       ? get_step_path(directory.path(), *previous_step)
                                       : Path(),
                     .metrics = metrics.empty() && previous_step == step
                                    ? read_existing_metrics(step)
                                    : metrics},
                    options.max_snapshot_bytes},
        // The other rolled-back steps stay in place until the new one has been written.
        .hooks = {.on_arrival = [save] { save->quarantine_later_steps(/*is_own_step_only=*/true); },
                  .on_written = std::bind_front(&StepSave::prepare_commit, save),
                  .after_commit = std::bind_front(&StepSave::apply_retention, save),
                  .allows_user_files = is_leader && directory.classify_entry(step) ==
                                                        StepDirectory::EntryKind::kUserFiles},
        .on_nan_scan = std::bind_front(&StepSave::exchange_nan_parameters, save),
        .on_success = std::bind_front(&StepSave::record_success, save)};
  }

  // Returns false if the last save of this Manager is still running after `timeout`.
  bool wait_for_last_save(Seconds timeout = Seconds::max()) {
    is_used = true;
    return !last_save || last_save != PendingSave::Job::get_current() ||
           last_save->wait_until_ended(timeout);
  }

  void reset_channel() {
    channel = std::make_shared<FailureChannel>(options.group);
    stop_consensus.reset();
  }
};

Manager::Manager(const Path& directory, ManagerOptions options, Storage& storage)
    : impl_(std::make_unique<Impl>(directory, std::move(options), storage)) {
  validate_retention(impl_->options.retention);
}

Manager::~Manager() {
  if (std::uncaught_exceptions() <= impl_->initial_exception_count) return;
  try {
    report_failure("an exception destroyed the Manager.");
  } catch (const std::exception&) {  // An interrupt. The exception in flight takes precedence.
  }
}

void Manager::set_group(Group group) {
  impl_->options.group = std::move(group);
  impl_->reset_channel();
}

PendingSave Manager::save(int64_t step, const std::function<SaveInput()>& capture,
                          const Metrics& metrics) {
  bool may_collide = false;
  const auto prepare = [&] {
    const std::optional<int64_t> previous_step = impl_->find_previous_step(step);
    may_collide = impl_->run->last_step != step &&
                  (previous_step == step || impl_->directory.is_foreign_checkpoint(step));
    return impl_->prepare_save(step, previous_step, capture, metrics);
  };
  const auto earlier_save = PendingSave::Job::get_current();
  try {
    PendingSave pending = start_background_save(prepare, path(step), impl_->options.group,
                                                impl_->directory.storage(), impl_->begin_call());
    impl_->last_save = PendingSave::Job::get_current();
    // Only rank 0 knows whether the step may be overwritten. Waiting makes all ranks throw here.
    if (may_collide && impl_->options.group.rank != 0) pending.result();
    return pending;
  } catch (...) {
    // This may be the error of the last save, which wait() then must not repeat.
    if (impl_->last_save == earlier_save && !PendingSave::Job::get_current())
      impl_->last_save.reset();
    throw;
  }
}

PendingSave Manager::save(int64_t step, const TrainState& state, const Metrics& metrics) {
  const auto capture = [&] {
    SaveInput input = capture_state(state, impl_->options.overlap);
    input.snapshot = impl_->options.snapshot;
    input.filter = {impl_->options.include, impl_->options.exclude};
    return input;
  };
  return save(step, capture, metrics);
}

void Manager::wait() {
  impl_->wait_for_last_save();
  if (const auto job = std::exchange(impl_->last_save, nullptr)) job->wait_and_rethrow();
}

std::optional<int64_t> Manager::restore_latest(const Restorer& restorer) {
  ResumeResult result;
  impl_->run_restore("restore_latest", restorer,
                     [&](const ResumeContext& context) { result = restore_latest_step(context); });
  impl_->run->last_step = result.step.value_or(kNoStep);
  impl_->run->rollback_step = result.has_newer_steps ? result.step.value_or(kNoStep) : kNoStep;
  return result.step;
}

void Manager::restore(int64_t step, const Restorer& restorer) {
  impl_->run_restore("restore", restorer,
                     [&](const ResumeContext& context) { restore_step(context, step); });
  impl_->run->last_step = step;
  impl_->run->rollback_step = step;
}

std::optional<int64_t> Manager::restore_latest(const TrainState& state,
                                               const MatchOptions& options) {
  return restore_latest(impl_->make_restorer(state, options));
}

RestoreReport Manager::restore(const TrainState& state, int64_t step, const MatchOptions& options) {
  restore(step, impl_->make_restorer(state, options));
  return report();
}

const RestoreReport& Manager::report() const { return impl_->report; }

bool Manager::should_stop() {
  if (impl_->is_stopping) return true;
  if (!impl_->signals) impl_->signals = std::make_unique<StopSignals>();
  if (impl_->stop_consensus) {
    impl_->begin_call()();
  } else {
    impl_->run_collective("should_stop", [](Coordinator&) {});
    impl_->stop_consensus.emplace(impl_->options.group, impl_->channel->get_key_prefix());
  }
  return impl_->is_stopping = impl_->stop_consensus->cast_vote(impl_->signals->poll_signals());
}

void Manager::report_failure(const std::string& reason) {
  constexpr Seconds kLogDelay{2};
  const Group& group = impl_->options.group;
  if (group.size == 1) return;
  const auto publish_failure = [&] {
    try {
      if (impl_->is_used) return impl_->channel->publish_failure(reason);
      // The ranks share no key yet, so this fails the next operation of the group.
      create_coordinator(group, format_operation_name("close", impl_->directory.path()))
          ->fail({ErrorCode::kInterrupted, reason});
    } catch (const Error&) {  // The store is unreachable, which the other ranks also detect.
    }
  };
  publish_failure();
  if (!impl_->wait_for_last_save(kLogDelay)) {
    group.log(
        fmt::format("rank {} is waiting for its background save to end, after an exception: {}",
                    group.rank, reason));
  }
  if (!impl_->last_save) return;
  // The first save connects the channel only when its write has ended.
  impl_->wait_for_last_save();
  publish_failure();
}

void Manager::close() {
  bool has_pending_sigterm = false;
  {
    // The handlers stay installed until the save has ended, so that a second signal cannot kill it.
    const std::unique_ptr<StopSignals> signals = std::move(impl_->signals);
    impl_->reset_channel();
    wait();
    has_pending_sigterm = signals && signals->has_received_sigterm() && !impl_->is_stopping;
  }
  if (has_pending_sigterm) std::raise(SIGTERM);
}

Path Manager::path(int64_t step) const { return get_step_path(impl_->directory.path(), step); }

std::vector<int64_t> Manager::steps() const {
  impl_->wait_for_last_save();
  return list_saved_steps(impl_->directory.storage(), impl_->directory.path());
}

Metrics Manager::metrics(int64_t step) const {
  impl_->wait_for_last_save();
  return impl_->directory.read_metadata(step).metrics;
}

std::optional<int64_t> Manager::best_step() const {
  const Retention& retention = impl_->options.retention;
  if (retention.best.empty()) {
    throw_error(ErrorCode::kInvalid,
                "best_step() needs a metric name. Set `best` when creating the Manager.");
  }
  History history;
  for (const int64_t step : steps()) {
    try {
      history[step] = impl_->directory.read_metadata(step);
    } catch (const Error& error) {  // Another job may have deleted the step since the listing.
      if (error.code() != ErrorCode::kNotFound) throw;
    }
  }
  return find_best_step(history, retention.best, retention.mode == Retention::Mode::kMax);
}

}  // namespace ckpt
