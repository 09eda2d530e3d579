#include "formats/blobs.h"

#include <algorithm>

#include "base/strings.h"
#include "base/throw_error.h"
#include "formats/inflater.h"
#include "state/names.h"

namespace ckpt {
namespace {

constexpr int64_t kMaxDeflateRatio = 1032;  // The highest ratio that deflate can reach.
constexpr size_t kMaxInflaterCount = 2 * kDefaultWorkerCount;

/// A virtual file holds one deflated or in-memory blob, and has a negative number.
bool is_in_virtual_file(const BlockRead& block) { return block.file < 0; }

/// Returns the offset of `blob` in the file that the read pipeline sees.
int64_t get_blob_offset(const Blob& blob) { return blob.deflated_size >= 0 ? 0 : blob.offset; }

}  // namespace

FileId Blobs::add_file(const Path& path, std::shared_ptr<ReadableFile> file) {
  if (!file) file = storage_.open(path);
  if (!file) {
    throw_error(ErrorCode::kDamaged, "{} is missing. {}", quote_string(path.native()),
                kDownloadHint);
  }
  const int64_t size = file->size();
  const std::lock_guard guard(mutex_);
  files_.push_back({path, size, files_.size() < kMaxOpenFileCount ? std::move(file) : nullptr});
  return std::ssize(files_) - 1;
}

std::shared_ptr<ReadableFile> Blobs::file(FileId id) const {
  const FileEntry& entry = get_file_entry(id);
  if (entry.file) return entry.file;
  std::shared_ptr<ReadableFile> file = storage_.open(entry.path);
  if (!file || file->size() != entry.size) throw_file_changed(entry.path);
  return file;
}

std::shared_ptr<ReadableFile> Blobs::get_blob_file(const Blob& blob) const {
  return blob.memory ? blob.memory : file(blob.file);
}

int64_t Blobs::file_count() const {
  const std::lock_guard guard(mutex_);
  return std::ssize(files_);
}

int64_t Blobs::count() const {
  const std::lock_guard guard(mutex_);
  return std::ssize(blobs_);
}

const Blobs::FileEntry& Blobs::get_file_entry(FileId id) const {
  const std::lock_guard guard(mutex_);
  return files_.at(id);
}

Blobs::BlobEntry& Blobs::get_blob_entry(BlobId id) const {
  const std::lock_guard guard(mutex_);
  return blobs_.at(id);
}

BlobId Blobs::add(Blob blob) {
  const bool is_deflated = blob.deflated_size >= 0;
  const int64_t stored_size = is_deflated ? blob.deflated_size : blob.size;
  const int64_t limit = blob.memory ? blob.memory->size() : file_size(blob.file);
  if (blob.offset < 0 || blob.size < 0 ||
      (is_deflated && blob.size / kMaxDeflateRatio > stored_size)) {
    throw_blob_error(blob, blob.name,
                     fmt::format("gives it an invalid offset or size ({} bytes at offset {})",
                                 blob.size, blob.offset));
  }
  if (blob.offset > limit || stored_size > limit - blob.offset) {
    throw_blob_error(
        blob, blob.name,
        fmt::format("is truncated: it ends at byte {}, but this entry has {} bytes at offset {}",
                    limit, stored_size, blob.offset));
  }
  const std::lock_guard guard(mutex_);
  blobs_.emplace_back(std::move(blob));
  return std::ssize(blobs_) - 1;
}

std::shared_ptr<Inflater> Blobs::get_inflater(BlobId id) {
  const Blob& blob = (*this)[id];
  std::shared_ptr<ReadableFile> file = get_blob_file(blob);
  const StorageLimits limits = get_limits();
  const std::lock_guard guard(mutex_);
  const auto cached = std::ranges::find(inflaters_, id, [](auto& entry) { return entry.first; });
  if (cached != inflaters_.end()) {
    inflaters_.splice(inflaters_.begin(), inflaters_, cached);
  } else {
    inflaters_.emplace_front(
        id, std::make_shared<Inflater>(std::move(file), blob.offset, blob.deflated_size, limits));
    if (inflaters_.size() > kMaxInflaterCount) inflaters_.pop_back();
  }
  return inflaters_.front().second;
}

BlockRead Blobs::make_block_read(BlobId id, const std::string& name) const {
  const Blob& blob = (*this)[id];
  return {.file = blob.memory || blob.deflated_size >= 0 ? -1 - id : blob.file,
          .offset = get_blob_offset(blob),
          .name = &name,
          .blob = id};
}

StorageLimits Blobs::get_limits() {
  return file_count() > 0 ? storage_.get_limits(path(0)) : StorageLimits();
}

bool Blobs::is_cached(const BlockRead& block, int64_t offset, int64_t size) {
  return is_in_virtual_file(block) || file(block.file)->is_cached(offset, size);
}

void Blobs::read_range(const BlockRead& block, int64_t offset, std::span<std::byte> buffer,
                       int64_t min_size, Access access) {
  const Blob& blob = (*this)[block.blob];
  if (blob.deflated_size < 0) {
    if (get_blob_file(blob)->read(offset, buffer, access) < min_size)
      throw_file_changed(path(blob.file));
  } else if (!get_inflater(block.blob)->read(offset, buffer.first(min_size))) {
    throw_corrupt(block, "has malformed compressed data");
  }
}

void Blobs::update_checksum(const BlockRead& block, const std::byte* bytes) {
  auto& [blob, crc] = get_blob_entry(block.blob);
  if (!blob.crc32) return;
  crc.add(block.offset - get_blob_offset(blob), {bytes, static_cast<size_t>(block.stored_size)});
  check_crc(block.blob, *block.name);
}

void Blobs::read(BlobId id, int64_t offset, std::span<std::byte> buffer, const std::string& name) {
  BlockRead block = make_block_read(id, name);
  block.offset += offset;
  block.stored_size = std::ssize(buffer);
  read_range(block, block.offset, buffer, block.stored_size, Access::kCached);
  update_checksum(block, buffer.data());
}

std::string Blobs::read_all(BlobId id) {
  const Blob& blob = (*this)[id];
  std::string bytes(blob.size, '\0');
  read(id, 0, std::as_writable_bytes(std::span(bytes)), blob.name);
  return bytes;
}

std::vector<PiecewiseCrc::Range> Blobs::find_unchecked_ranges(BlobId id) const {
  const auto& [blob, crc] = get_blob_entry(id);
  return crc.find_gaps(0, blob.size);
}

void Blobs::check_crc(BlobId id, const std::string& name) const {
  const auto& [blob, crc] = get_blob_entry(id);
  const std::optional<uint32_t> actual_crc = crc.get_value();
  if (!blob.crc32 || !actual_crc || actual_crc == blob.crc32) return;
  throw_blob_error(blob, name,
                   fmt::format("is corrupt: the {} bytes at offset {} do not match their CRC32",
                               blob.size, blob.offset));
}

void Blobs::throw_corrupt(const BlockRead& block, std::string_view problem) const {
  throw_blob_error((*this)[block.blob], *block.name, problem);
}

void Blobs::throw_blob_error(const Blob& blob, const std::string& name,
                             std::string_view problem) const {
  throw_error(ErrorCode::kDamaged, "cannot read {}: {} {}. {}", format_entry_name(name),
              blob.file < file_count() ? quote_string(path(blob.file).native()) : "the file",
              problem, kDownloadHint);
}

}  // namespace ckpt
