#pragma once

#include <deque>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "ckpt/storage/storage.h"
#include "codec/crc32.h"
#include "storage/file_bytes.h"
#include "transfer/block_reader.h"

namespace ckpt {

class Inflater;

using FileId = int64_t;
using BlobId = int64_t;

/// The last sentence of an error about a corrupt file of an external format.
inline constexpr std::string_view kDownloadHint = "Download or copy it again.";

/// A byte range that tensors are views of, such as a zip entry.
struct Blob {
  FileId file = 0;
  int64_t offset = 0;
  int64_t size = 0;                 ///< After inflation.
  std::string name{};               ///< For errors that have no tensor name.
  std::optional<uint32_t> crc32{};  ///< Of all `size` bytes.
  int64_t deflated_size = -1;       ///< The stored size, if the blob is a raw deflate stream.
  std::shared_ptr<ReadableFile> memory{};  ///< If set, it holds the blob instead of `file`.
};

/// The files of a checkpoint in an external format, and the blobs in them. Thread-safe.
class Blobs final : public BlockStore {
 public:
  explicit Blobs(Storage& storage) : storage_(storage) {}

  /// Opens `path` unless `file` is given. Throws kDamaged if the file is missing.
  FileId add_file(const Path& path, std::shared_ptr<ReadableFile> file = nullptr);
  [[nodiscard]] std::shared_ptr<ReadableFile> file(FileId id) const;
  [[nodiscard]] std::shared_ptr<ReadableFile> get_blob_file(const Blob& blob) const;
  [[nodiscard]] const Path& path(FileId id) const { return get_file_entry(id).path; }
  [[nodiscard]] int64_t file_size(FileId id) const { return get_file_entry(id).size; }
  [[nodiscard]] int64_t file_count() const;

  /// Throws kDamaged if the file ends before the blob does.
  BlobId add(Blob blob);
  [[nodiscard]] const Blob& operator[](BlobId id) const { return get_blob_entry(id).blob; }
  [[nodiscard]] int64_t count() const;

  /// Reads a range of a blob and adds it to the blob's CRC. Then calls check_crc().
  void read(BlobId id, int64_t offset, std::span<std::byte> buffer, const std::string& name);

  /// Returns the checked contents of a blob, whose size the caller must have bounded.
  std::string read_all(BlobId id);

  /// Returns an empty block at the start of a blob. It points to `name`.
  [[nodiscard]] BlockRead make_block_read(BlobId id, const std::string& name) const;

  /// Returns the ranges of a blob that have not been added to its CRC.
  [[nodiscard]] std::vector<PiecewiseCrc::Range> find_unchecked_ranges(BlobId id) const;

  /// Throws kDamaged, naming the tensor `name`, if the blob's CRC is complete and wrong.
  void check_crc(BlobId id, const std::string& name) const;

  StorageLimits get_limits() override;
  bool is_cached(const BlockRead& block, int64_t offset, int64_t size) override;
  void read_range(const BlockRead& block, int64_t offset, std::span<std::byte> buffer,
                  int64_t min_size, Access access) override;
  void update_checksum(const BlockRead& block, const std::byte* bytes) override;
  [[noreturn]] void throw_corrupt(const BlockRead& block, std::string_view problem) const override;

 private:
  struct FileEntry {
    Path path;
    int64_t size = 0;
    std::shared_ptr<ReadableFile> file;  // Null if there are too many files to keep open.
  };
  struct BlobEntry {
    explicit BlobEntry(Blob description) : blob(std::move(description)), crc(blob.size) {}
    Blob blob;
    PiecewiseCrc crc;
  };

  [[nodiscard]] const FileEntry& get_file_entry(FileId id) const;
  [[nodiscard]] BlobEntry& get_blob_entry(BlobId id) const;
  std::shared_ptr<Inflater> get_inflater(BlobId id);
  [[noreturn]] void throw_blob_error(const Blob& blob, const std::string& name,
                                     std::string_view problem) const;

  Storage& storage_;
  mutable std::mutex mutex_;
  std::deque<FileEntry> files_;
  mutable std::deque<BlobEntry> blobs_;
  std::list<std::pair<BlobId, std::shared_ptr<Inflater>>> inflaters_;  // Most recently used first.
};

}  // namespace ckpt
