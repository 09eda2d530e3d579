#pragma once

#include <map>
#include <string>
#include <string_view>

#include "ckpt/distributed/coordinator.h"
#include "ckpt/state/state.h"
#include "ckpt/storage/storage.h"

namespace ckpt {

/// Named values that describe a checkpoint, such as a validation loss.
using Metrics = std::map<std::string, double>;

struct NativeSaveOptions {
  bool compress = false;  ///< Lossless.
  /// An earlier checkpoint in the same storage. Unchanged data is verified there and then shared by
  /// hard link or server-side copy, or written as usual if that fails.
  Path reuse_from{};
  Metrics metrics{};  ///< Rank 0's are stored in the manifest.
};

/// Returns the name that ranks compare at the start of an operation, such as `save of "/runs/a"`,
/// for create_coordinator().
std::string format_operation_name(std::string_view verb, const Path& path);

/// Writes the state of all ranks to the directory `path`, creating its parents, and returns when it
/// is durable. After any failure, `path` holds the old checkpoint or the new one. Ends the
/// coordinator's operation: a failure on any rank throws on all.
///
/// First waits for this process's background save, and throws its error if that is unreported.
void save(State state, const Path& path, Coordinator& coordinator,
          const NativeSaveOptions& options = {}, Storage& storage = get_default_storage());

}  // namespace ckpt
