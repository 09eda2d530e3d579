#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "formats/blobs.h"

namespace ckpt::torch_format {

/// A cache of the decompressed zstd items of a DCP checkpoint. An item can only be decompressed in
/// full, so the most recent ones are kept and evicted ones are decompressed again. Thread-safe.
class ZstdItemCache {
 public:
  explicit ZstdItemCache(Blobs& blobs) : blobs_(blobs) {}

  /// Raises the capacity to fit all items of a tensor of `bytes`, between which one read may
  /// alternate.
  void reserve_for_tensor(int64_t bytes);

  /// Returns the decompressed content of `stored`, which must be smaller than `max_bytes`. The file
  /// must not outlive this object.
  std::shared_ptr<ReadableFile> open(BlobId stored, int64_t max_bytes);

 private:
  /// `expected_bytes` is the decompressed size, or 0 if unknown.
  std::shared_ptr<const std::string> get_decompressed(BlobId stored, int64_t expected_bytes,
                                                      int64_t max_bytes);

  Blobs& blobs_;
  std::mutex mutex_;
  std::unordered_map<BlobId, std::shared_ptr<const std::string>> cache_;
  std::deque<BlobId> order_;  // Oldest first.
  int64_t cached_bytes_ = 0;
  int64_t largest_tensor_ = 0;
};

}  // namespace ckpt::torch_format
