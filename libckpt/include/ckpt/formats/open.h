#pragma once

#include <memory>

#include "ckpt/state/source.h"
#include "ckpt/storage/storage.h"

namespace ckpt {

/// Opens the checkpoint at `path`, reading only its index. The format is detected by content, and a
/// Manager's directory resolves to its latest step. `storage` must outlive the source.
std::unique_ptr<Source> open(const Path& path, Storage& storage = get_default_storage());

}  // namespace ckpt
