#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <random>
#include <string>

#include "storage/posix/file_system.h"

namespace ckpt::test {

/// A file system in memory that simulates power loss: a file's contents are durable once it is
/// synced, and a directory's entries once that directory is. Thread-safe.
class CrashFileSystem final : public FileSystem {
 public:
  CrashFileSystem();
  ~CrashFileSystem() override;

  /// Runs before each call that changes anything, and may throw. A failed write is partial.
  std::function<void()> before_change = [] {};
  bool has_links = true;
  bool has_exchange = true;
  bool has_directory_renames = true;
  bool has_locks = true;
  std::chrono::seconds file_age{};  ///< Reported for every path.

  /// Discards unsynced changes. With `random`, each directory keeps a random prefix of them.
  void simulate_power_loss(std::mt19937* random = nullptr);

  std::unique_ptr<ReadableFile> open(const Path& path) override;
  std::unique_ptr<WritableFile> create_file(const Path& path, FileMode mode) override;
  std::unique_ptr<FileLock> try_lock(const Path& path) override;
  FileType get_file_type(const Path& path) override;
  std::vector<std::string> list_directory(const Path& directory) override;
  void create_directory(const Path& path, FileMode mode) override;
  void rename(const Path& from, const Path& to) override;
  bool try_rename_directory(const Path& from, const Path& to) override;
  bool try_exchange(const Path& first, const Path& second) override;
  bool try_link(const Path& from, const Path& to) override;
  void remove(const Path& path) override;
  void sync_directory(const Path& path) override;
  void touch(const Path& /*path*/) override {}
  std::chrono::seconds get_age(const Path& /*path*/) override { return file_age; }

 private:
  struct Inode;
  class OpenFile;
  using Ref = Inode*;

  Ref make_inode(bool is_directory);
  Ref find_inode(const Path& path);
  Ref get_directory(const Path& path);
  void set_entry(const Path& path, Ref inode);
  void set_entries(const Path& first, Ref first_inode, const Path& second, Ref second_inode);

  std::recursive_mutex mutex_;
  std::vector<std::unique_ptr<Inode>> inodes_;  // The root comes first.
};

}  // namespace ckpt::test
