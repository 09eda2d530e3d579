#pragma once

#include "checkpoint/save_rounds.h"
#include "ckpt/checkpoint/save_async.h"

namespace ckpt {

/// The inputs of a background save. Objects that the callbacks refer to must outlive the save.
struct BackgroundWork {
  SaveInput input;
  BackgroundSaveOptions options;
  SaveHooks hooks{};
  /// If set, each rank scans its parameters for NaN and calls this after its write, with the
  /// name of a parameter that contains NaN, or an empty string. It may run rounds on `coordinator`.
  std::function<void(Coordinator& coordinator, const std::string& nan_parameter)> on_nan_scan{};
  std::function<void()> on_success{};  ///< Runs on each rank before any wait for the save returns.
};

/// Implements save_async(). Calls `prepare` after the previous save has ended. `check_peers` is
/// polled like `group.interrupt`, but also on the background thread; if it throws, the save fails.
PendingSave start_background_save(const std::function<BackgroundWork()>& prepare, const Path& path,
                                  Group group, Storage& storage,
                                  std::function<void()> check_peers = {});

}  // namespace ckpt
