#pragma once

#include <functional>
#include <string>

#include "ckpt/storage/storage.h"

namespace ckpt {

using LogFunction = std::function<void(const std::string& message)>;

struct RemovalLog {
  LogFunction info;  ///< Receives one message for each deletion.
  LogFunction warning;
};

/// Deletes the checkpoint at `path`, of any format, so that after a crash it is complete or absent.
/// Other files in its directory are kept, as by Storage::remove_checkpoint(). For a symbolic link,
/// deletes only the link. Does nothing if `path` is missing or is a directory without a checkpoint.
/// Logs a warning and returns false if the directory is write-protected. Not collective.
bool remove_checkpoint(const Path& path, const RemovalLog& log,
                       Storage& storage = get_default_storage());

/// Deletes the files that killed saves and removals left in a directory of checkpoints. Logs a
/// warning for an entry that cannot be deleted, and continues.
void remove_stale_files(const Path& directory, const RemovalLog& log,
                        Storage& storage = get_default_storage());

}  // namespace ckpt
