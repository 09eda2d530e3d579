// Record locks (fcntl), because they work on NFS and a forked data loader does not inherit them.
// They never conflict inside one process, so a registry covers that case.
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>
#include <set>
#include <utility>

#include "base/per_process.h"
#include "storage/posix/posix_file_system.h"

namespace ckpt {
namespace {

using Inode = std::pair<dev_t, ino_t>;

struct LockRegistry {
  std::mutex mutex;
  std::set<Inode> held;
};

class PosixLock final : public FileLock {
 public:
  PosixLock(int fd, Inode inode) : fd_(fd), inode_(std::move(inode)) {}
  PosixLock(const PosixLock&) = delete;
  PosixLock& operator=(const PosixLock&) = delete;

  ~PosixLock() override {
    auto& registry = get_process_singleton<LockRegistry>();
    const std::lock_guard guard(registry.mutex);
    close(fd_);
    registry.held.erase(inode_);
  }

 private:
  int fd_;
  Inode inode_;
};

Inode get_inode(const struct stat& status) { return {status.st_dev, status.st_ino}; }

}  // namespace

std::unique_ptr<FileLock> PosixFileSystem::try_lock(const Path& path) {
  auto& registry = get_process_singleton<LockRegistry>();
  const std::lock_guard guard(registry.mutex);
  struct stat path_status{};
  // Checked before opening: closing any descriptor of the file would drop this process's lock.
  if (stat(path.c_str(), &path_status) == 0 && registry.held.contains(get_inode(path_status)))
    return nullptr;

  const int fd = ::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
  if (fd < 0 && errno == ENOENT) return nullptr;
  if (fd < 0) throw_errno("create", path);
  struct flock request{};
  request.l_type = F_WRLCK;
  // Any other error means a mount without locks, where the lease alone excludes other writers.
  const bool is_held = fcntl(fd, F_SETLK, &request) != 0 && (errno == EAGAIN || errno == EACCES);
  // A holder unlinks the file before it unlocks, so the lock may be on an unlinked file.
  struct stat file_status{};
  if (is_held || fstat(fd, &file_status) != 0 || stat(path.c_str(), &path_status) != 0 ||
      get_inode(path_status) != get_inode(file_status)) {
    close(fd);
    return nullptr;
  }
  registry.held.insert(get_inode(file_status));
  return std::make_unique<PosixLock>(fd, get_inode(file_status));
}

}  // namespace ckpt
