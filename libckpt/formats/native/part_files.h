#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>

#include "ckpt/storage/storage.h"
#include "planning/index/manifest.h"
#include "transfer/block_reader.h"

namespace ckpt {

/// Returns a block that only checks `extent`. It points to `name`.
inline BlockRead make_block_read(const Extent& extent, const std::string& name) {
  return {extent.part, extent.offset, extent.size, &name, extent.digest};
}

/// The part files of one native checkpoint. A block's file number is its part. Thread-safe.
class PartFiles final : public BlockStore {
 public:
  /// Opens all parts if there are few, so that they stay readable if the checkpoint is replaced.
  /// `manifest` must outlive this.
  PartFiles(Storage& storage, Path directory, const Manifest& manifest);

  /// Returns the checked bytes of `block`.
  std::string read_block(const BlockRead& block);

  /// Returns `cannot read "<tensor name>": "<file>"`.
  [[nodiscard]] std::string format_error_prefix(const BlockRead& block) const;

  StorageLimits get_limits() override { return storage_.get_limits(directory_); }
  bool is_cached(const BlockRead& block, int64_t offset, int64_t size) override;
  void read_range(const BlockRead& block, int64_t offset, std::span<std::byte> buffer,
                  int64_t min_size, Access access) override;

  /// Throws kChanged if the checkpoint has been replaced, and otherwise kDamaged.
  [[noreturn]] void throw_corrupt(const BlockRead& block, std::string_view problem) const override;

 private:
  /// Throws if the file is missing, or if its size differs from the manifest's.
  std::shared_ptr<ReadableFile> open_part(const BlockRead& block);
  void check_unchanged() const;

  Storage& storage_;
  Path directory_;
  const Manifest& manifest_;
  std::mutex mutex_;
  std::map<int64_t, std::shared_ptr<ReadableFile>> open_files_;
};

}  // namespace ckpt
