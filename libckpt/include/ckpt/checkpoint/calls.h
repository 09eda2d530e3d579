// Saves and restores a TrainState. With a group of several ranks, every rank makes the same call,
// and an Error on one rank is thrown on all.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "ckpt/checkpoint/save_async.h"
#include "ckpt/checkpoint/train_state.h"
#include "ckpt/planning/options.h"

namespace ckpt {

struct SaveOptions {
  Group group{};          ///< The participating ranks and the timeout. By default, this rank only.
  bool compress = false;  ///< Lossless.
  std::string format = "ckpt";  ///< Or an external format: "torch", "safetensors".
  /// Globs of the names to save and to omit; see NameFilter.
  std::vector<std::string> include{};
  std::vector<std::string> exclude{};
  /// For safetensors: makes the output a directory of shards of at most this size.
  int64_t max_shard_bytes = 0;
  bool drop_tied = false;  ///< For an external format: keeps only the first name of a tied tensor.
};

struct SaveAsyncOptions {
  Group group{};
  bool compress = false;
  /// Also copies parameters and optimizer state in the background. Call wait_copied() before
  /// modifying them.
  bool overlap = false;
  /// A state that exceeds this limit, or the available host memory, is written without a snapshot.
  int64_t max_snapshot_bytes = INT64_MAX;
  /// kDevice borrows GPU memory from LibTorch's allocator, so it needs a LibTorch tensor in the
  /// state.
  SnapshotLocation snapshot = SnapshotLocation::kHost;
  /// Globs of the names to save and to omit; see NameFilter.
  std::vector<std::string> include{};
  std::vector<std::string> exclude{};
};

/// The fields from `strict` to `per_rank` are those of MatchOptions.
struct RestoreOptions {
  Group group{};
  bool strict = true;
  bool cast = false;
  std::string select{};
  std::vector<std::string> include{};
  std::vector<std::string> exclude{};
  std::vector<std::pair<std::string, std::string>> rename{};
  std::vector<RegexRename> rename_regex{};
  std::vector<std::pair<std::string, PerRankPolicy>> per_rank{};
  /// Whether ranks that need the same bytes read them once and exchange them over the process
  /// group. By default they do so between hosts, while that is faster than reading.
  std::optional<bool> share_reads{};
};

/// Returns when the checkpoint is durable on every rank. After any failure, `path` contains either
/// the old checkpoint or the new one.
void save(const TrainState& state, const Path& path, const SaveOptions& options = {});

/// Returns once it has a snapshot of the state. An error is thrown by result(), or else by the next
/// save, or else is printed at process exit, with exit status 1.
PendingSave save_async(const TrainState& state, const Path& path,
                       const SaveAsyncOptions& options = {});

/// Blocks until the background save no longer reads the source tensors. Needed only with `overlap`.
void wait_copied();

/// Restores `state` from the checkpoint at `path`, of any format. Tensors stay on their devices.
/// All ranks validate their states before any value is modified.
RestoreReport restore(const TrainState& state, const Path& path,
                      const RestoreOptions& options = {});

}  // namespace ckpt
