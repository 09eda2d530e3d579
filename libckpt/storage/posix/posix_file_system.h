#pragma once

#include <memory>
#include <string_view>

#include "storage/posix/file_system.h"

namespace ckpt {

/// The mounted file systems of this host.
class PosixFileSystem : public FileSystem {
 public:
  std::unique_ptr<ReadableFile> open(const Path& path) override;
  FileType get_file_type(const Path& path) override;
  std::vector<std::string> list_directory(const Path& directory) override;
  std::unique_ptr<WritableFile> create_file(const Path& path, FileMode mode) override;
  void create_directory(const Path& path, FileMode mode) override;
  std::unique_ptr<FileLock> try_lock(const Path& path) override;
  void rename(const Path& from, const Path& to) override;
  bool try_rename_directory(const Path& from, const Path& to) override;
  bool try_exchange(const Path& first, const Path& second) override;
  bool try_link(const Path& from, const Path& to) override;
  void remove(const Path& path) override;
  void sync_directory(const Path& path) override;
  void touch(const Path& path) override;
  std::chrono::seconds get_age(const Path& path) override;
  FileMode get_mode(const Path& path) override;
  void set_mode(const Path& path, const Permissions& mode) override;
  bool is_symlink(const Path& path) override;
  bool is_mount_point(const Path& path) override;
  bool is_writable(const Path& directory) override;
  bool is_fuse(const Path& path) override;
};

/// Throws kIo for the current errno: `cannot <action> "<path>": <cause>`.
[[noreturn]] void throw_errno(std::string_view action, const Path& path);

/// Discards a network client's cached "no such file" results for the components of `path`, which
/// another host may have created since. Returns whether `path` now exists; if not, errno is ENOENT.
bool revalidate_missing_path(const Path& path);

/// Sets the owner, group and mode of a new file, as far as the user and the mount permit.
void apply_permissions(int descriptor, const Permissions& permissions);

}  // namespace ckpt
