#pragma once

#include "storage/object/object_store.h"

namespace ckpt {

/// Implements Storage on an object store, with no renames, links or locks. The path
/// "scheme://bucket/object" has the key "bucket/object".
class ObjectStorage : public Storage {
 public:
  /// `store` must outlive this object.
  explicit ObjectStorage(ObjectStore& store) : store_(store) {}

  std::unique_ptr<ReadableFile> open(const Path& path) override;
  FileType get_file_type(const Path& path) override;
  std::vector<std::string> list_directory(const Path& directory) override;
  StorageLimits get_limits(const Path& /*path*/) override { return store_.get_limits(); }
  std::unique_ptr<WriteTransaction> begin_transaction(const Path& path,
                                                      TransactionOptions options) override;
  std::unique_ptr<WriteTransaction> join_transaction(const Path& path,
                                                     const std::string& token) override;
  bool is_writable(const Path& /*directory*/) override { return true; }
  void remove_file(const Path& path) override;
  Path remove_checkpoint(const Path& directory, const std::vector<std::string>& names) override;
  void move_checkpoint(const Path& from, const Path& to, const std::string& index_name) override;
  CleanupResult remove_stale_files(const Path& directory) override;

  [[nodiscard]] ObjectStore& store() const { return store_; }

  void remove_entries(const Path& directory, std::span<const std::string> names);
  void write_journal(const Path& directory, std::span<const std::string> names);

 private:
  ObjectStore& store_;
};

std::string get_object_key(const Path& path);

}  // namespace ckpt
