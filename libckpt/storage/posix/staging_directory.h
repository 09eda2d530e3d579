// The layout of a staging root, which all writers of one path share:
//
//   lock                     an advisory lock, for an immediate kBusy where locks work
//   old                      see kDisplacedName
//   save-<id>-<writer>/      a writer's staging directory; its modification time is the lease
//     new                    the output, a file or a directory
//
// Every change that a writer makes to its path renames something into or out of its staging
// directory. Deleting that directory therefore revokes the lease.
#pragma once

#include <memory>
#include <set>
#include <string>
#include <string_view>

#include "storage/lease.h"
#include "storage/posix/file_system.h"

namespace ckpt {

inline constexpr std::string_view kOutputName = "new";

/// A writer's staging directory, which is deleted with this object.
class StagingDirectory {
 public:
  /// Creates it in the staging root `inside` or next to `target`. Revokes dead and expired writers
  /// in both roots, and undoes their unfinished replacement of `target`. Throws kBusy if a writer
  /// is active; for `wait`, see wait_for_revocable_leases().
  StagingDirectory(FileSystem& file_system, Path target, bool inside, bool wait);
  StagingDirectory(const StagingDirectory&) = delete;
  StagingDirectory& operator=(const StagingDirectory&) = delete;
  ~StagingDirectory();

  [[nodiscard]] const Path& path() const { return path_; }
  [[nodiscard]] uint64_t id() const { return lease_.id(); }

  /// Whether the constructor found the files of an interrupted writer.
  [[nodiscard]] bool has_recovered() const { return has_recovered_; }

  void check_not_revoked() const;

  /// Makes the destructor keep the staging root if `target` is then an empty directory, so that
  /// has_uncommitted_files() distinguishes it from corruption until a cleanup removes both.
  void mark_target_incomplete() { is_target_incomplete_ = true; }

  /// Deletes `file` if it exists. A later writer may reuse any name but that of a part file, so
  /// such a file is moved into this directory, which fails after a revocation.
  void discard_file(const Path& file) const;

  /// Returns the transaction IDs of the other writers that could still commit.
  [[nodiscard]] std::set<std::string> list_other_writers() const;

  /// Moves the output to `target`, and the file or directory that was there into the staging root.
  /// That is one step where the file system can exchange two paths, and otherwise two.
  void replace_target();

 private:
  void create_and_lock();
  void revoke_other_writers(bool wait);
  void release() noexcept;

  FileSystem& file_system_;
  Path target_;
  Path root_;
  Path other_root_;
  LeaseHolder lease_;
  Path path_;
  std::unique_ptr<FileLock> lock_;
  bool has_recovered_ = false;
  bool holds_old_contents_ = false;
  bool is_target_incomplete_ = false;
};

/// Deletes the staging root of an unknown path, unless a writer is active in it or it holds the old
/// contents of that path.
void remove_abandoned_staging_root(FileSystem& file_system, const Path& root);

}  // namespace ckpt
