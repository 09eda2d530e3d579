#pragma once

#include <memory>

#include "formats/format.h"

namespace ckpt {

/// Opens a checkpoint of the native format, and reads only its manifest. `storage` must outlive the
/// source.
std::unique_ptr<Source> open_native(const Path& path, Storage& storage);

/// Format::write for the native format. Stores `source` as if the ranks of a job had saved it.
void write_native(Source& source, WriteTransaction& transaction, const FormatOptions& options);

Format get_native_format();

}  // namespace ckpt
