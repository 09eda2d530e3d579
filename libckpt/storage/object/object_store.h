#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ckpt/storage/storage.h"

namespace ckpt {

struct ObjectInfo {
  int64_t size = 0;
  std::string etag{};
  /// The time since the last modification, by the server's clock (Date minus Last-Modified).
  std::chrono::seconds age{};
};

/// Empty for an unconditional write. Otherwise the ETag that the object must have (If-Match), or ""
/// if it must not exist (If-None-Match: *).
using Precondition = std::optional<std::string>;

struct ObjectListing {
  std::vector<std::string> keys{};
  std::vector<std::string> prefixes{};  ///< Each ends with "/".
};

struct MultipartUpload {
  std::string key{};
  std::string id{};
};

/// The requests of an object store, on which ObjectStorage implements Storage. A key is
/// "bucket/object", not percent-encoded. Thread-safe. An implementation retries transient failures
/// and throws kIo for the rest.
class ObjectStore {
 public:
  virtual ~ObjectStore() = default;

  /// `request_bytes` is also the minimum size of all but the last part of a multipart upload.
  [[nodiscard]] virtual StorageLimits get_limits() const = 0;

  /// Returns nothing if the object does not exist.
  virtual std::optional<ObjectInfo> head_object(const std::string& key) = 0;

  /// Fills `buffer` from a non-empty range inside the object. Returns false if the object no longer
  /// exists or no longer has `etag`.
  virtual bool get_range(const std::string& key, const std::string& etag, int64_t offset,
                         std::span<std::byte> buffer) = 0;

  /// Returns the full keys that start with `prefix`, which ends with "/". Unless `recursive`, keys
  /// with a further "/" are grouped into `prefixes`.
  virtual ObjectListing list_objects(const std::string& prefix, bool recursive) = 0;

  /// Returns the new ETag, or nothing if `precondition` failed. A retry after a lost response may
  /// fail its precondition although the first attempt succeeded; the caller checks for that.
  virtual std::optional<std::string> put_object(const std::string& key,
                                                std::span<const std::byte> bytes,
                                                const Precondition& precondition) = 0;

  /// Copies on the server. Returns false if `from` is missing or cannot be copied, as above 5 GB.
  virtual bool copy_object(const std::string& from, const std::string& to) = 0;

  /// Ignores keys that do not exist.
  virtual void delete_objects(std::span<const std::string> keys) = 0;

  /// Does nothing if the object is missing or no longer has `etag`.
  virtual void delete_object_if_unchanged(const std::string& key, const std::string& etag) = 0;

  virtual MultipartUpload create_upload(const std::string& key) = 0;

  /// `part_number` starts at 1. Parts may be uploaded concurrently. Returns the part's ETag.
  virtual std::string upload_part(const MultipartUpload& upload, int part_number,
                                  std::span<const std::byte> bytes) = 0;

  /// Returns false if `precondition` failed. The implementation resolves a lost response itself.
  virtual bool complete_upload(const MultipartUpload& upload,
                               std::span<const std::string> part_etags,
                               const Precondition& precondition) = 0;

  /// Ignores an upload that does not exist.
  virtual void abort_upload(const MultipartUpload& upload) = 0;

  /// Returns the unfinished uploads whose keys start with `prefix`, as far as the server lists
  /// them.
  virtual std::vector<MultipartUpload> list_uploads(const std::string& prefix) = 0;
};

}  // namespace ckpt
