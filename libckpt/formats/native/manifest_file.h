#pragma once

#include <optional>

#include "ckpt/base/error.h"
#include "ckpt/storage/storage.h"
#include "planning/index/manifest.h"

namespace ckpt {

/// The last sentence of an error about corruption.
inline constexpr std::string_view kCorruptionHint =
    "Copy the checkpoint again from its source, or use an earlier one.";

/// Rethrows `error`, from decode_manifest() or decode_page(), as a sentence about `subject`.
[[noreturn]] void throw_decoding_error(const std::string& subject, const Error& error);

/// Returns nothing if `directory` has no manifest. Stores the size of the file in `*size`.
std::optional<Manifest> read_manifest(Storage& storage, const Path& directory,
                                      int64_t* size = nullptr);

/// Adds the part files of `manifest` to `transaction`, and writes the manifest as its index file.
/// Throws kIo if a part file of another rank is not visible.
void write_manifest(WriteTransaction& transaction, const Manifest& manifest);

}  // namespace ckpt
