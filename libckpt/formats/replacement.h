// The one rule for what a write may replace, for all formats.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "formats/format.h"

namespace ckpt {

inline constexpr std::string_view kNativeFormat = "ckpt";

/// What a write may replace, other than a directory without visible entries.
enum class ReplacePolicy {
  kNothing,
  /// A native or DCP checkpoint, a torch file, an empty file, or a checkpoint of the output's
  /// format. A directory may contain other files only if it and the output are native checkpoints.
  kCheckpoint,
  /// For safetensors. Like kCheckpoint, but shards also replace model.safetensors, and a directory
  /// with a config.json may contain other files, which are kept.
  kModelWeights,
  kCheckpointAmongOtherFiles,  ///< Any directory may also contain other files, which are kept.
  /// Like kCheckpoint, but any file may be replaced, and output in a format other than the native
  /// one may be added to a directory with other files.
  kForce,
};

/// Begins a transaction that writes `format` to the unresolved `path`. The output is a directory
/// for the native and DCP formats, and for safetensors if `is_sharded` or if `path` is a directory.
/// Throws kInvalid if `policy` does not allow replacing the contents of `path`.
std::unique_ptr<WriteTransaction> begin_output(Storage& storage, const Path& path,
                                               std::string_view format, ReplacePolicy policy,
                                               bool is_sharded = false);

/// Returns the entries of `directory` that form its checkpoint, of any format, index file first.
std::vector<std::string> list_checkpoint_files(const PathProbe& directory);

/// If `directory` has no committed checkpoint, removes the files of an unfinished or interrupted
/// write from its `names`, and returns them.
std::vector<std::string> extract_uncommitted_files(PathProbe& directory);

/// Returns the index file of a second checkpoint in a safetensors output directory, or "".
std::string find_competing_checkpoint(Storage& storage, const Path& directory);

/// Returns one log message for each path in `deleted`, the result of WriteTransaction::commit().
std::vector<std::string> format_deletions(Storage& storage, const std::vector<Path>& deleted);

}  // namespace ckpt
