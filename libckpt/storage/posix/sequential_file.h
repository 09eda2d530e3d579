#pragma once

#include <memory>

#include "ckpt/storage/storage.h"

namespace ckpt {

/// Returns a file that passes concurrent writes to `file` one at a time, in offset order, for a
/// mount that supports only appending.
std::unique_ptr<WritableFile> make_sequential_file(std::unique_ptr<WritableFile> file);

}  // namespace ckpt
