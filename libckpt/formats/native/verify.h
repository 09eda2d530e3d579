#pragma once

#include <vector>

#include "formats/native/native_index.h"

namespace ckpt {

/// Source::verify() for the native format: checks every page and block, and the padding.
std::vector<Error> verify_native(Source& source, const Manifest& manifest, NativeIndex& index,
                                 PartFiles& parts, const ProgressCallback& on_progress);

}  // namespace ckpt
