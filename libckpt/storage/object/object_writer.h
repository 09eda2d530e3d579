#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "storage/object/object_store.h"

namespace ckpt {

/// Uploads an object in consecutive parts of equal size, or in one request if it is smaller than a
/// part. The thread whose write fills a part uploads it, so memory is bounded by two parts per
/// concurrent write, and no write waits for another.
class ObjectWriter {
 public:
  ObjectWriter(ObjectStore& store, std::string key);
  ObjectWriter(const ObjectWriter&) = delete;
  ObjectWriter& operator=(const ObjectWriter&) = delete;
  ~ObjectWriter();  ///< Aborts an unfinished upload.

  [[nodiscard]] StorageLimits get_limits() const;

  /// Increases the part size if `size` bytes would need too many parts.
  void reserve(int64_t size);

  /// Thread-safe.
  void write(int64_t offset, std::span<const std::byte> bytes);

  /// Uploads the last part. Call it once, after all writes.
  void flush();

  /// Makes the object visible, after flush(). Returns false if `precondition` failed.
  bool publish(const Precondition& precondition);

 private:
  using Buffer = std::unique_ptr<std::byte[]>;
  struct PartBuffer {
    Buffer bytes;
    int64_t filled_bytes = 0;
  };

  Buffer acquire_buffer();  // Requires `mutex_`.
  void upload_part(int64_t part_index, std::span<const std::byte> bytes);
  [[nodiscard]] std::span<const std::byte> get_last_part() const;

  ObjectStore& store_;
  std::string key_;
  int64_t part_bytes_;
  std::mutex mutex_;
  std::map<int64_t, PartBuffer> partial_parts_;  // By part index.
  std::vector<Buffer> unused_buffers_;           // Reused, because a new one costs page faults.
  int64_t size_ = 0;
  int64_t written_bytes_ = 0;
  std::optional<MultipartUpload> upload_;
  std::vector<std::string> part_etags_;
};

}  // namespace ckpt
