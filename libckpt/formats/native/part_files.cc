#include "formats/native/part_files.h"

#include <utility>

#include "base/strings.h"
#include "base/throw_error.h"
#include "formats/native/manifest_file.h"
#include "state/names.h"

namespace ckpt {

PartFiles::PartFiles(Storage& storage, Path directory, const Manifest& manifest)
    : storage_(storage), directory_(std::move(directory)), manifest_(manifest) {
  if (manifest.parts.size() > kMaxOpenFileCount / 8) return;
  for (int64_t part = 0; part < std::ssize(manifest.parts); ++part) {
    std::shared_ptr<ReadableFile> file = storage_.open(directory_ / manifest.parts[part].name);
    if (file && file->size() == manifest.parts[part].size) open_files_[part] = std::move(file);
  }
}

std::shared_ptr<ReadableFile> PartFiles::open_part(const BlockRead& block) {
  {
    const std::lock_guard guard(mutex_);
    const auto cached = open_files_.find(block.file);
    if (cached != open_files_.end()) return cached->second;
  }
  const Part& part = manifest_.parts[block.file];
  std::shared_ptr<ReadableFile> file = storage_.open(directory_ / part.name);
  if (!file) throw_corrupt(block, "is missing");
  if (const int64_t size = file->size(); size != part.size) {
    throw_corrupt(block, fmt::format("is {}: it has {} bytes, but the manifest records {}",
                                     size < part.size ? "truncated" : "too long", size, part.size));
  }
  const std::lock_guard guard(mutex_);
  if (open_files_.size() >= kMaxOpenFileCount) open_files_.erase(open_files_.begin());
  return open_files_.try_emplace(block.file, std::move(file)).first->second;
}

bool PartFiles::is_cached(const BlockRead& block, int64_t offset, int64_t size) {
  return open_part(block)->is_cached(offset, size);
}

void PartFiles::read_range(const BlockRead& block, int64_t offset, std::span<std::byte> buffer,
                           int64_t min_size, Access access) {
  const std::shared_ptr<ReadableFile> file = open_part(block);
  int64_t byte_count = 0;
  try {
    byte_count = file->read(offset, buffer, access);
  } catch (const Error& error) {
    check_unchanged();  // On NFS, the handle of a removed file becomes stale.
    throw_error(error.code(), "cannot read {}: {}", format_entry_name(*block.name), error.what());
  }
  if (byte_count < min_size) {
    throw_corrupt(block, fmt::format("is truncated: it ends before byte {}", offset + min_size));
  }
}

std::string PartFiles::read_block(const BlockRead& block) {
  open_part(block);  // Checks the file's size before the allocation.
  std::string bytes(block.stored_size, '\0');
  const auto buffer = std::as_writable_bytes(std::span(bytes));
  read_range(block, block.offset, buffer, block.stored_size, Access::kCached);
  if (compute_digest(bytes) != block.digest) reread_block(block, buffer.data());
  return bytes;
}

std::string PartFiles::format_error_prefix(const BlockRead& block) const {
  return fmt::format("cannot read {}: {}", format_entry_name(*block.name),
                     quote_string((directory_ / manifest_.parts[block.file].name).native()));
}

void PartFiles::throw_corrupt(const BlockRead& block, std::string_view problem) const {
  check_unchanged();
  throw_decoding_error(format_error_prefix(block), {ErrorCode::kDamaged, std::string(problem)});
}

void PartFiles::check_unchanged() const {
  const std::optional<Manifest> current = read_manifest(storage_, directory_);
  if (current && current->id == manifest_.id) return;
  throw_error(ErrorCode::kChanged, "{} changed while it was being read: it was {}. Open it again.",
              quote_string(directory_.native()), current ? "overwritten" : "removed");
}

}  // namespace ckpt
