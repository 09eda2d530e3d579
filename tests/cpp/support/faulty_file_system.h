#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string_view>
#include <utility>

#include "ckpt/base/error.h"
#include "storage/posix/posix_file_system.h"

namespace ckpt::test {

/// The real file system, with a hook before each call that changes it. The hook may throw.
class FaultyFileSystem final : public PosixFileSystem {
 public:
  std::function<void(std::string_view call, const Path& path)> before = [](auto&&...) {};
  std::function<void(int64_t size)> before_read = [](int64_t) {};
  std::atomic<int64_t> bytes_read = 0;
  bool has_exchange = true;
  bool has_links = true;

  std::unique_ptr<ReadableFile> open(const Path& path) override {
    std::unique_ptr<ReadableFile> file = PosixFileSystem::open(path);
    return file ? std::make_unique<Reader>(*this, std::move(file)) : nullptr;
  }
  std::unique_ptr<WritableFile> create_file(const Path& path, FileMode mode) override {
    before("create", path);
    return std::make_unique<Writer>(*this, PosixFileSystem::create_file(path, mode), path);
  }
  std::unique_ptr<FileLock> try_lock(const Path& path) override {
    before("lock", path);
    return PosixFileSystem::try_lock(path);
  }
  void create_directory(const Path& path, FileMode mode) override {
    before("create_directory", path);
    PosixFileSystem::create_directory(path, mode);
  }
  void rename(const Path& from, const Path& to) override {
    before("rename", to);
    PosixFileSystem::rename(from, to);
  }
  bool try_rename_directory(const Path& from, const Path& to) override {
    before("rename", to);
    return PosixFileSystem::try_rename_directory(from, to);
  }
  bool try_exchange(const Path& first, const Path& second) override {
    if (has_exchange) before("exchange", second);
    return has_exchange && PosixFileSystem::try_exchange(first, second);
  }
  bool try_link(const Path& from, const Path& to) override {
    if (has_links) before("link", to);
    return has_links && PosixFileSystem::try_link(from, to);
  }
  void remove(const Path& path) override {
    before("remove", path);
    PosixFileSystem::remove(path);
  }
  void sync_directory(const Path& path) override {
    before("sync_directory", path);
    PosixFileSystem::sync_directory(path);
  }

 private:
  struct Reader final : ReadableFile {
    Reader(FaultyFileSystem& owner, std::unique_ptr<ReadableFile> file)
        : owner(owner), file(std::move(file)) {}

    int64_t read(int64_t offset, std::span<std::byte> buffer, Access access) override {
      owner.before_read(std::ssize(buffer));
      owner.bytes_read += std::ssize(buffer);
      return file->read(offset, buffer, access);
    }
    int64_t size() override { return file->size(); }
    bool is_cached(int64_t offset, int64_t size) override { return file->is_cached(offset, size); }

    FaultyFileSystem& owner;
    std::unique_ptr<ReadableFile> file;
  };

  struct Writer final : WritableFile {
    Writer(FaultyFileSystem& owner, std::unique_ptr<WritableFile> file, Path path)
        : owner(owner), file(std::move(file)), path(std::move(path)) {}

    void write(int64_t offset, std::span<const std::byte> bytes, Access access) override {
      owner.before("write", path);
      file->write(offset, bytes, access);
    }
    void reserve(int64_t size) override { file->reserve(size); }
    void sync_and_close() override {
      owner.before("sync", path);
      file->sync_and_close();
    }

    FaultyFileSystem& owner;
    std::unique_ptr<WritableFile> file;
    Path path;
  };
};

}  // namespace ckpt::test
