#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ckpt/checkpoint/save_async.h"
#include "ckpt/planning/options.h"

namespace ckpt {

class TrainState;

/// Selects the steps that a Manager keeps. Without `keep`, it keeps all of them. The newest step
/// without NaN in its parameters is always kept, as is the best step by an earlier `best`.
struct Retention {
  enum class Mode { kMin, kMax };

  std::optional<int64_t> keep{};        ///< The number of newest steps to keep.
  std::optional<int64_t> keep_every{};  ///< Also keep every multiple of this.
  std::string best{};                   ///< Also keep the best step by this metric.
  Mode mode = Mode::kMin;
};

struct ManagerOptions {
  Retention retention{};
  bool reuse = false;  ///< Share unchanged data with the previous step.
  bool compress = false;
  int64_t max_snapshot_bytes = INT64_MAX;
  Group group{};
  /// For a TrainState; see SaveAsyncOptions and RestoreOptions.
  bool overlap = false;
  std::optional<bool> share_reads{};
  SnapshotLocation snapshot = SnapshotLocation::kHost;
  /// Receives one message for each deletion, on rank 0. If empty, `group.log` does.
  std::function<void(const std::string&)> log_info{};
  /// For a TrainState: globs of the names to save and to omit; see NameFilter.
  std::vector<std::string> include{};
  std::vector<std::string> exclude{};
};

/// Manages a directory with one checkpoint per step. It overwrites and deletes only steps that it
/// wrote, and steps that this process has read (by any call) together with all earlier ones.
///
/// All ranks of the group make the same calls, each from one
/// thread; only path(), steps(), metrics() and best_step() are not collective.
class Manager {
 public:
  /// An adapter's collective restore from one path. It passes the report of its plan to `check`
  /// before it modifies the state.
  using Restorer = std::function<void(const Path& path, const Group& group,
                                      const std::function<void(const RestoreReport&)>& check)>;

  /// Does not access the storage.
  explicit Manager(const Path& directory, ManagerOptions options = {},
                   Storage& storage = get_default_storage());
  Manager(const Manager&) = delete;
  Manager& operator=(const Manager&) = delete;
  /// Calls report_failure() if an exception is propagating.
  ~Manager();

  /// Replaces `options.group`, for a job whose group is created after the Manager.
  void set_group(Group group);

  /// Saves in the background, as save_async() does, and deletes old steps once this one is durable.
  /// Rejects a step below the newest, unless restore() has rolled back to it or to an earlier one;
  /// the steps after the restored one are then renamed to "step-N.rolled-back".
  PendingSave save(int64_t step, const TrainState& state, const Metrics& metrics = {});
  PendingSave save(int64_t step, const std::function<SaveInput()>& capture,
                   const Metrics& metrics = {});

  /// Returns when the last save is durable, or throws its error if that is unreported.
  void wait();

  /// Restores the newest step that is not corrupt, and renames newer ones to "step-N.damaged".
  /// Returns nullopt if there is no step. Throws, and renames nothing, if all steps are corrupt, if
  /// the directory has only checkpoints that are not named "step-N", and on any other error.
  std::optional<int64_t> restore_latest(const TrainState& state, const MatchOptions& options = {});
  std::optional<int64_t> restore_latest(const Restorer& restorer);

  /// Restores `step`. The next save rolls the run back to it.
  RestoreReport restore(const TrainState& state, int64_t step, const MatchOptions& options = {});
  void restore(int64_t step, const Restorer& restorer);

  /// Returns the report of the last restore of a TrainState.
  [[nodiscard]] const RestoreReport& report() const;

  /// Call once per step. After SIGTERM or SIGUSR1 on any rank, it returns true from the same call
  /// on all ranks: with several ranks, one call after the furthest rank's. The first call installs
  /// the signal handlers, and waits for all ranks.
  bool should_stop();

  /// Tells the other ranks that this rank will make no further collective call, so that theirs
  /// throw kInterrupted with `reason` instead of timing out. Waits for a save that this rank has
  /// started.
  void report_failure(const std::string& reason);

  /// Calls wait(), and restores the previous signal handlers. A SIGTERM that was received after the
  /// last should_stop() is then raised again.
  void close();

  [[nodiscard]] Path path(int64_t step) const;

  /// Returns the saved steps in ascending order. These three methods wait for the last save to end.
  [[nodiscard]] std::vector<int64_t> steps() const;
  [[nodiscard]] Metrics metrics(int64_t step) const;
  [[nodiscard]] std::optional<int64_t> best_step() const;

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

/// Makes a data loader process ignore SIGUSR1, and SIGTERM from any process but its parent.
/// Launchers signal it together with its rank, which needs it until the last step has ended.
void shield_worker();

}  // namespace ckpt
