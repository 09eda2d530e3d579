// A lease in object storage is an object in the staging root of its path. Its content is its state:
//
//   "writing <count>"       renewed by conditional PUTs
//   "committing <index>"    its writer may replace the index file at any moment
//   "revoked"               its writer's next conditional PUT fails, so it cannot start to commit
//
// A lease that is committing cannot be revoked. Its writer's files are kept until another commit
// has replaced the index file, which makes that writer's conditional PUT of the index file fail.
#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "storage/lease.h"
#include "storage/object/object_storage.h"
#include "storage/staging.h"

namespace ckpt {

class ObjectLease {
 public:
  /// Creates the lease in the staging root `inside` or next to `target`, and revokes dead and
  /// expired writers. Throws kBusy if a writer is active; for `wait`, see
  /// wait_for_revocable_leases().
  ObjectLease(ObjectStorage& storage, Path target, bool inside, bool wait);
  ObjectLease(const ObjectLease&) = delete;
  ObjectLease& operator=(const ObjectLease&) = delete;
  ~ObjectLease();

  [[nodiscard]] uint64_t id() const { return holder_.id(); }
  [[nodiscard]] const Path& path() const { return path_; }

  [[nodiscard]] bool is_committing() const { return is_committing_; }

  /// Whether an expired writer could still commit, even after a commit of `index_name` if given.
  [[nodiscard]] bool has_pending_commit(const std::string& index_name = {}) const;

  /// These throw kBusy if the lease was revoked.
  void renew();
  void begin_commit(const std::string& index_name);

  /// Deletes the leases of the expired writers whose commits have become impossible, because
  /// `index_name` was replaced or deleted.
  void remove_pending_commits(const std::string& index_name);

  /// Aborts the uploads of this writer and of earlier ones, unless another writer has a lease. In a
  /// directory, those are the uploads of part files, `index_name` and the files in the journal.
  void abort_uploads(std::string_view index_name = kNativeIndexName);

  /// Returns a directory for temporary files, which is deleted with the lease.
  Path get_scratch_directory();

  /// Deletes the lease. The destructor instead revokes it, which deletes its writer's files.
  void release();

  /// Makes the destructor leave the lease, so that a later cleanup finds the path.
  void keep_for_cleanup() { is_kept_ = true; }

 private:
  struct PendingCommit {
    Path lease_path;
    std::string index_name;
  };

  void write_state(const std::string& state);

  ObjectStorage& storage_;
  Path target_;
  LeaseHolder holder_;
  Path path_;
  std::vector<PendingCommit> pending_commits_;
  std::mutex mutex_;
  std::string etag_;
  int64_t renewal_count_ = 0;
  bool is_committing_ = false;
  bool is_kept_ = false;
  bool has_scratch_directory_ = false;
};

std::vector<LeaseInfo> list_object_leases(ObjectStorage& storage, const Path& root,
                                          const Path& ignored_lease = {});

/// Revokes a lease, then deletes its writer's part files in `target` (unless that is empty) and the
/// lease. If its writer may be committing, changes nothing and returns the name of its index file.
/// Throws kBusy if the lease was renewed meanwhile.
std::optional<std::string> revoke_object_lease(ObjectStorage& storage, const LeaseInfo& lease,
                                               const Path& target);

}  // namespace ckpt
