#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ckpt/storage/storage.h"

namespace ckpt {

/// Held until it is destroyed or the process dies. Forked children do not inherit it.
class FileLock {
 public:
  virtual ~FileLock() = default;
};

struct Permissions {
  unsigned bits = 0;
  unsigned user_id = 0;
  unsigned group_id = 0;

  /// Returns the permissions of a directory that is as accessible as a file with these.
  [[nodiscard]] Permissions for_directory() const {
    return {bits | (bits & 0044) >> 2 | 0700, user_id, group_id};
  }
};

/// If empty, the process's identity and umask determine the permissions.
using FileMode = std::optional<Permissions>;

/// Implements Storage on the system calls of a mounted file system. Those are virtual so that tests
/// can inject failures and crashes at each of them.
class FileSystem : public Storage {
 public:
  StorageLimits get_limits(const Path& path) override;
  std::unique_ptr<WriteTransaction> begin_transaction(const Path& path,
                                                      TransactionOptions options) final;
  std::unique_ptr<WriteTransaction> join_transaction(const Path& path,
                                                     const std::string& token) final;
  bool is_writable(const Path& /*directory*/) override { return true; }
  void remove_file(const Path& path) final;
  Path remove_checkpoint(const Path& directory, const std::vector<std::string>& names) final;
  void move_checkpoint(const Path& from, const Path& to, const std::string& index_name) final;
  CleanupResult remove_stale_files(const Path& directory) final;

  /// Fails if the file exists.
  virtual std::unique_ptr<WritableFile> create_file(const Path& path, FileMode mode) = 0;

  /// Has no effect if the directory exists.
  virtual void create_directory(const Path& path, FileMode mode) = 0;

  /// Locks a file, creating it if necessary. Returns null if the lock is held or the parent
  /// directory is missing. Succeeds on a mount without locks.
  virtual std::unique_ptr<FileLock> try_lock(const Path& path) = 0;

  /// Atomically replaces a file or an empty directory.
  virtual void rename(const Path& from, const Path& to) = 0;

  /// Like rename(), but returns false if the file system cannot rename directories.
  virtual bool try_rename_directory(const Path& from, const Path& to) = 0;

  /// Atomically swaps two paths. Returns false if that is not possible, as on NFS and Lustre.
  virtual bool try_exchange(const Path& first, const Path& second) = 0;

  /// Creates the hard link `to`. Returns false if that is not possible, for any reason.
  virtual bool try_link(const Path& from, const Path& to) = 0;

  /// Removes a file or an empty directory, if it exists.
  virtual void remove(const Path& path) = 0;

  /// Makes the entries of a directory durable.
  virtual void sync_directory(const Path& path) = 0;

  /// Sets the modification time to the current time, if possible.
  virtual void touch(const Path& path) = 0;

  /// Returns the time since the last modification, by the file server's clock.
  virtual std::chrono::seconds get_age(const Path& path) = 0;

  virtual FileMode get_mode(const Path& /*path*/) { return {}; }
  virtual void set_mode(const Path& /*path*/, const Permissions& /*mode*/) {}
  virtual bool is_symlink(const Path& /*path*/) { return false; }
  virtual bool is_mount_point(const Path& /*path*/) { return false; }

  /// Whether the mount is a FUSE file system, which may lack basic operations.
  virtual bool is_fuse(const Path& /*path*/) { return false; }

  /// Creates a directory and its missing parents, durably.
  void create_directories(const Path& path);

  /// Removes a file, or a directory with its contents. Follows no symbolic link.
  void remove_tree(const Path& path);

  /// Removes entries of `directory`, many at a time.
  void remove_entries(const Path& directory, std::span<const std::string> names);

  /// Durably replaces the journal of `directory`, using the unused path `temporary`.
  void write_journal(const Path& directory, const Path& temporary,
                     std::span<const std::string> names, FileMode mode);

  /// Whether `path` is a directory and not a symbolic link to one.
  bool is_real_directory(const Path& path);
};

/// Calls `action` for each name, many at a time: a large job has thousands of part files, and on a
/// network file system each call takes milliseconds.
void for_each_file(std::span<const std::string> names,
                   const std::function<void(const std::string& name)>& action);

}  // namespace ckpt
