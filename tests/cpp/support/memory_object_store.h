#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <string>

#include "storage/object/object_storage.h"

namespace ckpt::test {

/// An object store in memory: no renames, links or locks, and only consecutive parts of equal size.
class MemoryObjectStore final : public ObjectStore {
 public:
  explicit MemoryObjectStore(int64_t part_bytes = 64 << 10) : part_bytes_(part_bytes) {}

  /// Runs before each request that changes anything, and may throw.
  std::function<void()> before_change = [] {};
  /// Runs after each such request has taken effect. Throwing simulates a lost response.
  std::function<void()> after_change = [] {};
  std::chrono::seconds object_age{};  ///< Reported for every object.

  [[nodiscard]] StorageLimits get_limits() const override { return {part_bytes_, 1, 4, true}; }
  std::optional<ObjectInfo> head_object(const std::string& key) override;
  bool get_range(const std::string& key, const std::string& etag, int64_t offset,
                 std::span<std::byte> buffer) override;
  ObjectListing list_objects(const std::string& prefix, bool recursive) override;
  std::optional<std::string> put_object(const std::string& key, std::span<const std::byte> bytes,
                                        const Precondition& precondition) override;
  bool copy_object(const std::string& from, const std::string& to) override;
  void delete_objects(std::span<const std::string> keys) override;
  void delete_object_if_unchanged(const std::string& key, const std::string& etag) override;
  MultipartUpload create_upload(const std::string& key) override;
  std::string upload_part(const MultipartUpload& upload, int part_number,
                          std::span<const std::byte> bytes) override;
  bool complete_upload(const MultipartUpload& upload, std::span<const std::string> part_etags,
                       const Precondition& precondition) override;
  void abort_upload(const MultipartUpload& upload) override;
  std::vector<MultipartUpload> list_uploads(const std::string& prefix) override;

 private:
  struct Object {
    std::string bytes;
    std::string etag;
  };
  struct Upload {
    std::string key;
    std::map<int, std::string> parts{};
  };

  void apply_change(const std::function<void()>& change);
  Upload& get_upload(const MultipartUpload& upload);
  std::optional<std::string> store_object(const std::string& key, std::string bytes,
                                          const Precondition& precondition);

  int64_t part_bytes_;
  std::mutex mutex_;
  std::map<std::string, Object> objects_;
  std::map<std::string, Upload> uploads_;  // By ID.
  int64_t next_id_ = 0;
};

}  // namespace ckpt::test
