#pragma once

#include "ckpt/storage/storage.h"

namespace ckpt {

/// Returns the backend to which get_default_storage() forwards `path`, or any other `storage`.
Storage& get_backend(Storage& storage, const Path& path);

}  // namespace ckpt
