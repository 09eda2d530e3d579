#include "formats/native/manifest_file.h"

#include "base/parallel.h"
#include "base/strings.h"
#include "base/throw_error.h"
#include "storage/file_bytes.h"

namespace ckpt {

void throw_decoding_error(const std::string& subject, const Error& error) {
  throw_error(error.code(), "{} {}. {}", subject, error.what(),
              error.code() == ErrorCode::kVersion ? "Upgrade libckpt." : kCorruptionHint);
}

std::optional<Manifest> read_manifest(Storage& storage, const Path& directory, int64_t* size) {
  const Path path = directory / kManifestName;
  const std::unique_ptr<ReadableFile> file = storage.open(path);
  if (!file) return std::nullopt;
  const int64_t file_size = file->size();
  if (file_size > INT32_MAX) {
    throw_error(ErrorCode::kDamaged, "{} is larger than any manifest. {}",
                quote_string(path.native()), kCorruptionHint);
  }
  if (size != nullptr) *size = file_size;
  // The first read may have been corrupted in transit.
  for (bool is_retry = false;; is_retry = true) {
    const std::string bytes = read_bytes(*file, 0, file_size);
    try {
      return decode_manifest(bytes);
    } catch (const Error& error) {
      if (is_retry) throw_decoding_error(quote_string(path.native()), error);
    }
  }
}

void write_manifest(WriteTransaction& transaction, const Manifest& manifest) {
  // A large job has thousands of parts, and on a network each check takes milliseconds.
  constexpr size_t kMaxConcurrentChecks = 32;
  parallel_for(
      manifest.parts.size(), kMaxConcurrentChecks, {}, [&](size_t index, size_t /*worker*/) {
        const Part& part = manifest.parts[index];
        if (transaction.add_remote_file(part.name, part.size)) return;
        throw_error(ErrorCode::kIo,
                    "cannot save to {}: rank 0 does not see all of {}, which another rank wrote. "
                    "The path must "
                    "be on a file system that all ranks share, not on a local disk of each host.",
                    quote_string(transaction.path().native()), quote_string(part.name));
      });
  write_and_close(*transaction.create_index_file(std::string(kManifestName)),
                  encode_manifest(manifest));
}

}  // namespace ckpt
