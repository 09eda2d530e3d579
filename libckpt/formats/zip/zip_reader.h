#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "formats/torch/tensors.h"

namespace ckpt::torch_format {

inline constexpr std::string_view kZipMagic = "PK\x03\x04";

struct ZipEntry {
  std::string name;  ///< Includes the directory prefix.
  Blob blob;
};

/// Returns the entries of the archive at `archive` in `file`. Validates that each entry is within
/// the archive, and that their total stored size does not exceed its size.
std::vector<ZipEntry> read_zip_directory(ReadableFile& file, const Blob& archive);

/// Reads a zip archive in PyTorch's layout, where all records are in one directory.
class ZipReader {
 public:
  /// Reads the central directory of the archive at `archive` in `file`.
  ZipReader(const std::shared_ptr<ReadableFile>& file, const Blob& archive);

  /// Also calls attach(). `archive` must be uncompressed and within its file.
  ZipReader(Blobs& blobs, const Blob& archive);

  /// Must be called before any record is accessed. `blobs` must contain the archive's file.
  void attach(Blobs& blobs) { blobs_ = &blobs; }

  [[nodiscard]] const std::vector<ZipEntry>& entries() const { return entries_; }

  /// The directory of `data.pkl`, with a trailing slash.
  [[nodiscard]] const std::string& directory() const { return directory_; }

  /// In these functions, `record` is relative to directory().
  [[nodiscard]] bool contains(std::string_view record) const;
  BlobId blob(std::string_view record);
  std::string read(std::string_view record);

  /// Returns the blob of entry `index`, adding it on first use.
  BlobId get_entry_blob(size_t index);

  [[nodiscard]] bool is_big_endian();

  /// Returns the lookup for the storages in `directory`, such as "data/". It refers to this object.
  Storages storages(const std::string& directory);

 private:
  Blobs* blobs_ = nullptr;
  std::vector<ZipEntry> entries_;
  std::vector<BlobId> ids_;
  std::map<std::string, size_t, std::less<>> indices_by_name_;
  std::string directory_;
};

}  // namespace ckpt::torch_format
