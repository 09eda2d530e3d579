#include "storage/posix/posix_file_system.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <ctime>
#include <system_error>

#include "base/strings.h"
#include "base/throw_error.h"

namespace ckpt {
namespace {

// File systems whose clients cache failed lookups and are not notified of changes.
constexpr std::array<uint32_t, 5> kLookupCachingTypes = {
    NFS_SUPER_MAGIC, FUSE_SUPER_MAGIC, V9FS_MAGIC, CIFS_SUPER_MAGIC, SMB2_SUPER_MAGIC};

// What file systems return for the rename of a directory if they lack it. gcsfuse returns EMFILE.
constexpr std::array kUnsupportedRenameErrors = {EMFILE, ENOSYS, ENOTSUP, EPERM, EXDEV, EINVAL};

// What file systems return for the sync of a directory if they lack it.
constexpr std::array kUnsupportedSyncErrors = {EINVAL, EROFS, ENOSYS, ENOTSUP};

uint32_t get_file_system_type(const Path& path) {
  struct statfs status{};
  return statfs(path.c_str(), &status) == 0 ? static_cast<uint32_t>(status.f_type) : 0;
}

// Bypasses a network client's attribute cache. Returns false and sets errno on failure.
bool stat_uncached(const Path& path, struct statx& status) {
  return statx(AT_FDCWD, path.c_str(), AT_STATX_FORCE_SYNC,
               STATX_TYPE | STATX_MODE | STATX_UID | STATX_GID | STATX_MTIME, &status) == 0;
}

bool path_exists(const Path& path) {
  struct statx status{};
  return stat_uncached(path, status);
}

// Returns errno, or 0 on success.
int rename_path(const Path& from, const Path& to) {
  const bool existed = path_exists(from);
  if (std::rename(from.c_str(), to.c_str()) == 0) return 0;
  const int cause = errno;
  // NFS reports the failure of a retransmitted request whose first attempt succeeded. If the parent
  // of `from` is gone as well, another writer deleted it instead.
  const bool succeeded = existed && get_file_system_type(to) == NFS_SUPER_MAGIC &&
                         !path_exists(from) && path_exists(from.parent_path()) && path_exists(to);
  return succeeded ? 0 : cause;
}

[[noreturn]] void throw_rename_error(int cause, const Path& from, const Path& to) {
  const std::string action = fmt::format("move {} to", quote_string(from.native()));
  errno = cause;
  throw_errno(action, to);
}

}  // namespace

void apply_permissions(int descriptor, const Permissions& permissions) {
  struct stat status{};
  if (fstat(descriptor, &status) != 0) return;
  // Only root can give a file away; other users can set the group if they belong to it.
  const auto [bits, user_id, group_id] = permissions;
  const bool has_group = (status.st_uid != user_id && fchown(descriptor, user_id, group_id) == 0) ||
                         status.st_gid == group_id ||
                         fchown(descriptor, static_cast<uid_t>(-1), group_id) == 0;
  // Another group gets no more access than other users had.
  const unsigned allowed_bits = has_group ? 0777 : 0707 | (bits & 0007) << 3;
  fchmod(descriptor, (bits & allowed_bits) | (status.st_mode & S_ISGID));
}

void throw_errno(std::string_view action, const Path& path) {
  const int cause = errno;
  const bool is_full = cause == ENOSPC || cause == EDQUOT;
  throw_error(ErrorCode::kIo, "cannot {} {}: {}.{}", action, quote_string(path.native()),
              std::generic_category().message(cause),
              is_full ? " Free some space, or save elsewhere." : "");
}

bool revalidate_missing_path(const Path& path) {
  const Path parent = path.parent_path();
  bool exists = false;
  if (parent != path && !parent.empty() &&
      (path_exists(parent) || revalidate_missing_path(parent)) &&
      std::ranges::contains(kLookupCachingTypes, get_file_system_type(parent))) {
    // Opening the parent revalidates its entries on NFS.
    const int fd = ::open(parent.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd >= 0) close(fd);
    // A FUSE client asks its server again only for a lookup with intent to create. A hard link to
    // a directory causes such a lookup and then always fails, so nothing is created.
    exists = path_exists(path) || (link(parent.c_str(), path.c_str()) != 0 && path_exists(path));
  }
  errno = ENOENT;
  return exists;
}

FileType PosixFileSystem::get_file_type(const Path& path) {
  struct statx status{};
  if (!stat_uncached(path, status) &&
      !(errno == ENOENT && revalidate_missing_path(path) && stat_uncached(path, status))) {
    if (errno == ENOENT || errno == ENOTDIR) return FileType::kMissing;
    throw_errno("stat", path);
  }
  if (S_ISDIR(status.stx_mode)) return FileType::kDirectory;
  return S_ISREG(status.stx_mode) ? FileType::kFile : FileType::kOther;
}

std::vector<std::string> PosixFileSystem::list_directory(const Path& directory) {
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(directory, error), end; entry != end;
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  errno = error.value();
  if (error) throw_errno("list", directory);
  return names;
}

void PosixFileSystem::create_directory(const Path& path, FileMode mode) {
  if (mkdir(path.c_str(), mode ? mode->bits & 0700 : 0777) == 0) {
    if (mode) set_mode(path, *mode);
    return;
  }
  const int cause = errno;
  if (get_file_type(path) == FileType::kDirectory) return;
  errno = cause;
  throw_errno("create the directory", path);
}

void PosixFileSystem::rename(const Path& from, const Path& to) {
  if (const int cause = rename_path(from, to)) throw_rename_error(cause, from, to);
}

bool PosixFileSystem::try_rename_directory(const Path& from, const Path& to) {
  const int cause = rename_path(from, to);
  if (cause != 0 && !std::ranges::contains(kUnsupportedRenameErrors, cause)) {
    throw_rename_error(cause, from, to);
  }
  return cause == 0;
}

bool PosixFileSystem::try_exchange(const Path& first, const Path& second) {
  return renameat2(AT_FDCWD, first.c_str(), AT_FDCWD, second.c_str(), RENAME_EXCHANGE) == 0;
}

bool PosixFileSystem::try_link(const Path& from, const Path& to) {
  return linkat(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), AT_SYMLINK_FOLLOW) == 0;
}

void PosixFileSystem::remove(const Path& path) {
  if (std::remove(path.c_str()) == 0) return;
  if (errno == ENOENT && (!revalidate_missing_path(path) || std::remove(path.c_str()) == 0)) return;
  if (errno != ENOENT) throw_errno("remove", path);
}

void PosixFileSystem::sync_directory(const Path& path) {
  const int fd = ::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (fd < 0 && errno == EACCES) return;  // Searchable but not readable, as /home often is.
  if (fd < 0) throw_errno("open the directory", path);
  const int cause = fsync(fd) == 0 ? 0 : errno;
  close(fd);
  errno = cause;
  if (cause != 0 && !std::ranges::contains(kUnsupportedSyncErrors, cause)) {
    throw_errno("sync the directory", path);
  }
}

void PosixFileSystem::touch(const Path& path) { utimensat(AT_FDCWD, path.c_str(), nullptr, 0); }

// Touching the parent yields the current time by the clock that stamps `path`.
std::chrono::seconds PosixFileSystem::get_age(const Path& path) {
  struct statx status{};
  int64_t now = std::time(nullptr);
  if (utimensat(AT_FDCWD, path.parent_path().c_str(), nullptr, 0) == 0 &&
      stat_uncached(path.parent_path(), status)) {
    now = status.stx_mtime.tv_sec;
  }
  if (get_file_type(path) == FileType::kMissing || !stat_uncached(path, status)) return {};
  return std::chrono::seconds(now - status.stx_mtime.tv_sec);
}

FileMode PosixFileSystem::get_mode(const Path& path) {
  struct statx status{};
  return stat_uncached(path, status)
             ? FileMode({status.stx_mode & 0777U, status.stx_uid, status.stx_gid})
             : FileMode();
}

void PosixFileSystem::set_mode(const Path& path, const Permissions& mode) {
  const int fd = ::open(path.c_str(), O_RDONLY | O_NONBLOCK | O_NOFOLLOW | O_CLOEXEC);
  if (fd < 0) return;
  apply_permissions(fd, mode);
  close(fd);
}

bool PosixFileSystem::is_mount_point(const Path& path) {
  struct statx status{};
  struct statx parent{};
  return stat_uncached(path, status) && stat_uncached(path.parent_path(), parent) &&
         ((status.stx_attributes & STATX_ATTR_MOUNT_ROOT) != 0 ||
          status.stx_dev_major != parent.stx_dev_major ||
          status.stx_dev_minor != parent.stx_dev_minor);
}

bool PosixFileSystem::is_symlink(const Path& path) {
  std::error_code ignored;
  return std::filesystem::is_symlink(path, ignored);
}

// The mode is checked as well, so that `chmod a-w` also protects a checkpoint from root.
bool PosixFileSystem::is_writable(const Path& directory) {
  const FileMode mode = get_mode(directory);
  return (!mode || (mode->bits & 0222) != 0) &&
         (access(directory.c_str(), W_OK) == 0 || errno != EACCES);
}

bool PosixFileSystem::is_fuse(const Path& path) {
  return get_file_system_type(path) == FUSE_SUPER_MAGIC;
}

}  // namespace ckpt
