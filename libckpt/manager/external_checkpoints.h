#pragma once

#include <functional>
#include <string>

#include "ckpt/storage/storage.h"

namespace ckpt {

/// For a run directory that has no steps: searches it, by file name, for checkpoints that are named
/// differently. Throws kInvalid if one appears to be from a training run, such as "checkpoint-500",
/// "last.ckpt" or "step-100.pt". Names any other tensor files in a call to `log_warning`.
void reject_external_checkpoints(Storage& storage, const Path& directory,
                                 const std::function<void(const std::string&)>& log_warning);

}  // namespace ckpt
