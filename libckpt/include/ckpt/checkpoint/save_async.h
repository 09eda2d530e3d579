#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "ckpt/checkpoint/save.h"
#include "ckpt/planning/options.h"

namespace ckpt {

/// Where a background save first copies GPU tensors.
enum class SnapshotLocation {
  kHost,
  kDevice,  ///< Unused memory on each tensor's GPU; the host for tensors that do not fit.
};

/// The state that an adapter passes to a background save.
struct SaveInput {
  State state;
  /// Tensors to copy in the background. They must not change until wait_copied() returns.
  std::vector<TensorId> overlapped{};
  /// Returns a tensor of `overlapped` that changed after the capture. Called once, on any thread.
  std::function<std::optional<TensorId>()> find_changed{};
  /// Keeps the tensors' memory alive. Released, on any thread, when it is no longer read.
  std::shared_ptr<const void> owner{};
  SnapshotLocation snapshot = SnapshotLocation::kHost;
  NameFilter filter{};  ///< The entries to save. The others are not copied.
};

/// Returns the tensors that only an optimizer step modifies: parameters and optimizer state.
/// Excludes capturable optimizers, because a CUDA graph replays their steps without any hook.
std::vector<TensorId> find_overlappable_tensors(const State& state);

struct BackgroundSaveOptions {
  NativeSaveOptions save{};
  /// A state that exceeds this limit, or the available host memory, is written without a snapshot.
  int64_t max_snapshot_bytes = INT64_MAX;
};

/// A handle to a background save. Copies refer to the same save, and destroying them does not
/// cancel it. Waits poll the group's `interrupt`; if that throws, the save keeps running.
class PendingSave {
 public:
  class Job;
  explicit PendingSave(std::shared_ptr<Job> job) : job_(std::move(job)) {}

  /// Returns true if the save has succeeded or failed within `timeout`.
  [[nodiscard]] bool wait_for(Seconds timeout) const;

  /// Returns when the checkpoint is durable on every rank, or throws the error of the save.
  void result() const;

  /// Returns when overlapped tensors may change.
  void wait_copied() const;

 private:
  std::shared_ptr<Job> job_;
};

/// Like save(), but returns once it has a snapshot of the state, which may then change on any
/// stream. `group.store` must stay valid until the save ends, which `group.owner` can ensure.
///
/// A process has one snapshot, so this first waits for its previous save. If that failed and
/// result() was not called, this throws its error and starts no save. An error that is unreported
/// when the process exits is printed, and sets the exit status to 1.
///
/// `capture` is called on this thread; if it throws, the save fails on all ranks.
PendingSave save_async(const std::function<SaveInput()>& capture, const Path& path, Group group,
                       const BackgroundSaveOptions& options = {},
                       Storage& storage = get_default_storage());

/// Returns the last background save of this process, if it is running or has an unreported error.
std::optional<PendingSave> get_background_save();

/// Blocks until this process has no running save. The next save reports any error.
void wait_for_background_save();

/// Cancels the background save of this process, unless it commits first, and waits for it to end.
void cancel_background_save();

}  // namespace ckpt
