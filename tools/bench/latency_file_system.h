#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <thread>
#include <utility>

#include "storage/posix/posix_file_system.h"

namespace ckpt::bench {

/// The real file system, with a simulated network latency before every call. Counts the calls.
class LatencyFileSystem final : public PosixFileSystem {
 public:
  explicit LatencyFileSystem(std::chrono::microseconds latency) : latency_(latency) {}

  /// Returns the number of calls since the last call of this function.
  int64_t take_call_count() { return call_count_.exchange(0); }

  std::unique_ptr<ReadableFile> open(const Path& path) override {
    std::unique_ptr<ReadableFile> file = simulate_request().open(path);
    return file ? std::make_unique<Reader>(*this, std::move(file)) : nullptr;
  }
  std::unique_ptr<WritableFile> create_file(const Path& path, FileMode mode) override {
    return std::make_unique<Writer>(*this, simulate_request().create_file(path, mode));
  }
  std::unique_ptr<FileLock> try_lock(const Path& path) override {
    return simulate_request().try_lock(path);
  }
  FileType get_file_type(const Path& path) override {
    return simulate_request().get_file_type(path);
  }
  FileMode get_mode(const Path& path) override { return simulate_request().get_mode(path); }
  std::vector<std::string> list_directory(const Path& directory) override {
    return simulate_request().list_directory(directory);
  }
  void create_directory(const Path& path, FileMode mode) override {
    simulate_request().create_directory(path, mode);
  }
  void rename(const Path& from, const Path& to) override { simulate_request().rename(from, to); }
  bool try_rename_directory(const Path& from, const Path& to) override {
    return simulate_request().try_rename_directory(from, to);
  }
  bool try_exchange(const Path& /*first*/, const Path& /*second*/) override { return false; }
  bool try_link(const Path& from, const Path& to) override {
    return simulate_request().try_link(from, to);
  }
  void remove(const Path& path) override { simulate_request().remove(path); }
  void sync_directory(const Path& path) override { simulate_request().sync_directory(path); }

 private:
  struct Reader final : ReadableFile {
    Reader(LatencyFileSystem& owner, std::unique_ptr<ReadableFile> file)
        : owner(owner), file(std::move(file)) {}

    int64_t read(int64_t offset, std::span<std::byte> buffer, Access access) override {
      owner.simulate_request();
      return file->read(offset, buffer, access);
    }
    int64_t size() override {
      owner.simulate_request();
      return file->size();
    }
    // The page cache is on the client.
    bool is_cached(int64_t offset, int64_t size) override { return file->is_cached(offset, size); }

    LatencyFileSystem& owner;
    std::unique_ptr<ReadableFile> file;
  };

  struct Writer final : WritableFile {
    Writer(LatencyFileSystem& owner, std::unique_ptr<WritableFile> file)
        : owner(owner), file(std::move(file)) {}

    void write(int64_t offset, std::span<const std::byte> bytes, Access access) override {
      owner.simulate_request();
      file->write(offset, bytes, access);
    }
    void reserve(int64_t size) override {
      owner.simulate_request();
      file->reserve(size);
    }
    void sync_and_close() override {
      owner.simulate_request();
      file->sync_and_close();
    }

    LatencyFileSystem& owner;
    std::unique_ptr<WritableFile> file;
  };

  FileSystem& simulate_request() {
    ++call_count_;
    std::this_thread::sleep_for(latency_);
    return server_;
  }

  PosixFileSystem server_;
  std::chrono::microseconds latency_;
  std::atomic<int64_t> call_count_ = 0;
};

}  // namespace ckpt::bench
