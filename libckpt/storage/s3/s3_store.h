#pragma once

#include "ckpt/storage/storage.h"

namespace ckpt::s3 {

/// Returns the Storage for s3:// paths under the current AWS configuration. It is never destroyed,
/// and its open files keep that configuration. Throws kInvalid for a malformed configuration.
Storage& get_storage();

}  // namespace ckpt::s3
