#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <mutex>
#include <utility>

#include "storage/posix/posix_file_system.h"

namespace ckpt {
namespace {

class PosixFile final : public ReadableFile, public WritableFile {
 public:
  PosixFile(Path path, int fd, int flags) : path_(std::move(path)), fd_(fd), flags_(flags) {}
  PosixFile(const PosixFile&) = delete;
  PosixFile& operator=(const PosixFile&) = delete;

  ~PosixFile() override {
    if (mapping_ != MAP_FAILED) munmap(mapping_, mapping_size_);
    if (direct_fd_ >= 0) close(direct_fd_);
    if (fd_ >= 0) close(fd_);
  }

  int64_t read(int64_t offset, std::span<std::byte> buffer, Access access) override {
    return transfer("read", std::ssize(buffer), access, [&](int fd, int64_t done) {
      return pread(fd, buffer.data() + done, buffer.size() - done, offset + done);
    });
  }

  void write(int64_t offset, std::span<const std::byte> bytes, Access access) override {
    const int64_t written = transfer("write", std::ssize(bytes), access, [&](int fd, int64_t done) {
      return pwrite(fd, bytes.data() + done, bytes.size() - done, offset + done);
    });
    errno = ENOSPC;
    if (written < std::ssize(bytes)) throw_errno("write", path_);
  }

  int64_t size() override { return static_cast<int64_t>(get_status().stx_size); }

  // mincore() needs a mapping. It is never accessed, so a truncation cannot raise SIGBUS.
  bool is_cached(int64_t offset, int64_t size) override {
    std::call_once(mapping_once_, [&] {
      mapping_size_ = this->size();
      mapping_ = mmap(nullptr, mapping_size_, PROT_NONE, MAP_SHARED, fd_, 0);
    });
    if (mapping_ == MAP_FAILED || offset + size > mapping_size_) return true;
    const int64_t page_size = sysconf(_SC_PAGESIZE);
    for (const int64_t sample_offset : {offset + size / 4, offset + size * 3 / 4}) {
      unsigned char resident = 1;
      mincore(static_cast<char*>(mapping_) + sample_offset / page_size * page_size, 1, &resident);
      if ((resident & 1) == 0) return false;
    }
    return true;
  }

  // Direct writes that extend a file are serialized, while those into preallocated space run
  // concurrently. The writes report any relevant failure. On tmpfs, fallocate() costs half as much
  // as writing, and would run before the writes instead of concurrently with them.
  void reserve(int64_t size) override {
    if (!is_on_tmpfs()) fallocate(fd_, 0, 0, size);
  }

  // tmpfs holds the inode's lock while it allocates and fills pages.
  [[nodiscard]] bool serializes_writes() const override { return is_on_tmpfs(); }

  void sync_and_close() override {
    if (fsync(fd_) != 0) throw_errno("sync", path_);
    for (int* fd : {&direct_fd_, &fd_}) {
      if (*fd >= 0 && close(std::exchange(*fd, -1)) != 0) throw_errno("close", path_);
    }
  }

  // Bypasses a network client's attribute cache, which may describe a file that was replaced.
  [[nodiscard]] struct statx get_status() const {
    struct statx result{};
    if (statx(fd_, "", AT_EMPTY_PATH | AT_STATX_FORCE_SYNC, STATX_TYPE | STATX_SIZE, &result) !=
        0) {
      throw_errno("stat", path_);
    }
    return result;
  }

 private:
  [[nodiscard]] bool is_on_tmpfs() const {
    struct statfs volume{};
    return fstatfs(fd_, &volume) == 0 && volume.f_type == TMPFS_MAGIC;
  }

  int get_descriptor(Access access) {
    if (access == Access::kCached || is_direct_rejected_) return fd_;
    std::call_once(direct_once_, [&] {
      // Through /proc, so that it is the same file even if the name was unlinked.
      const std::string self = "/proc/self/fd/" + std::to_string(fd_);
      direct_fd_ = open(self.c_str(), flags_ | O_DIRECT | O_CLOEXEC);
    });
    return direct_fd_ >= 0 ? direct_fd_ : fd_;
  }

  int64_t transfer(std::string_view action, int64_t size, Access access, const auto& call) {
    int64_t done = 0;
    while (done < size) {
      const int fd = get_descriptor(done % kDirectAlignment == 0 ? access : Access::kCached);
      const ssize_t count = call(fd, done);
      if (count == 0) break;
      if (count > 0) {
        done += count;
      } else if (errno == EINVAL && fd != fd_) {
        is_direct_rejected_ = true;
      } else if (errno != EINTR) {
        throw_errno(action, path_);
      }
    }
    return done;
  }

  Path path_;
  int fd_;
  int flags_;
  int direct_fd_ = -1;
  std::once_flag direct_once_;
  std::atomic<bool> is_direct_rejected_ = false;
  std::once_flag mapping_once_;
  void* mapping_ = MAP_FAILED;
  int64_t mapping_size_ = 0;
};

}  // namespace

std::unique_ptr<ReadableFile> PosixFileSystem::open(const Path& path) {
  // O_NONBLOCK keeps a FIFO from hanging the call, and has no effect on regular files.
  const auto open_file = [&] { return ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK); };
  int fd = open_file();
  if (fd < 0 && errno == ENOENT && revalidate_missing_path(path)) fd = open_file();
  if (fd < 0 && (errno == ENOENT || errno == ENOTDIR)) return nullptr;
  if (fd < 0) throw_errno("open", path);
  auto file = std::make_unique<PosixFile>(path, fd, O_RDONLY);
  if (!S_ISREG(file->get_status().stx_mode)) return nullptr;
  return file;
}

std::unique_ptr<WritableFile> PosixFileSystem::create_file(const Path& path, FileMode mode) {
  const int fd = ::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC,
                        mode ? mode->bits & 0700 : 0666);
  if (fd < 0) throw_errno("create", path);
  if (mode) apply_permissions(fd, *mode);
  return std::make_unique<PosixFile>(path, fd, O_WRONLY);
}

}  // namespace ckpt
