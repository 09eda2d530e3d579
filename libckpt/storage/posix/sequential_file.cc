#include "storage/posix/sequential_file.h"

#include <chrono>
#include <condition_variable>
#include <exception>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "base/throw_error.h"

namespace ckpt {
namespace {

// An early write waits this long for the preceding range, and is then buffered. It cannot wait
// indefinitely, because the thread that was to write that range may have failed before its call.
constexpr std::chrono::milliseconds kReorderTimeout{200};

class SequentialFile final : public WritableFile {
 public:
  explicit SequentialFile(std::unique_ptr<WritableFile> file) : file_(std::move(file)) {}

  void write(int64_t offset, std::span<const std::byte> bytes, Access /*access*/) override {
    if (bytes.empty()) return;
    // The mutex is held during appends, so a slow mount blocks the writers and bounds the buffers.
    std::unique_lock lock(mutex_);
    for (int64_t previous_size = -1; !error_ && offset != size_ && size_ != previous_size;) {
      previous_size = size_;
      appended_.wait_for(lock, kReorderTimeout, [&] { return error_ || size_ != previous_size; });
    }
    if (error_) std::rethrow_exception(error_);
    if (offset != size_) {
      buffered_.try_emplace(offset, bytes.begin(), bytes.end());
      return;
    }
    appended_.notify_all();  // The waiters run once the mutex is released.
    try {
      append(bytes);
      while (const auto next = buffered_.extract(size_)) append(next.mapped());
    } catch (...) {
      error_ = std::current_exception();
      throw;
    }
  }

  void reserve(int64_t /*size*/) override {}
  [[nodiscard]] bool serializes_writes() const override { return true; }

  void sync_and_close() override {
    if (error_) std::rethrow_exception(error_);
    if (!buffered_.empty())
      throw_error(ErrorCode::kInvalid, "byte {} of a file was not written.", size_);
    file_->sync_and_close();
  }

 private:
  // The kernel may split a direct write into concurrent requests, so the page cache is used.
  void append(std::span<const std::byte> bytes) {
    file_->write(size_, bytes, Access::kCached);
    size_ += std::ssize(bytes);
  }

  std::unique_ptr<WritableFile> file_;
  std::mutex mutex_;
  std::condition_variable appended_;
  int64_t size_ = 0;
  std::map<int64_t, std::vector<std::byte>> buffered_;  // By offset.
  std::exception_ptr error_;
};

}  // namespace

std::unique_ptr<WritableFile> make_sequential_file(std::unique_ptr<WritableFile> file) {
  return std::make_unique<SequentialFile>(std::move(file));
}

}  // namespace ckpt
