#include "transfer/request_writer.h"

#include <condition_variable>
#include <mutex>
#include <optional>

#include "base/parallel.h"

namespace ckpt {
namespace {

// Below this file size, the page cache is as fast as direct I/O and speeds up the next read.
constexpr int64_t kMinDirectFileBytes = 1 << 20;

/// Assigns file offsets in request order, as the requests' final sizes become known. Thread-safe.
class OffsetAllocator {
 public:
  OffsetAllocator(size_t request_count, size_t file_count)
      : sizes_(request_count, kUnknownSize), file_sizes_(file_count) {
    offsets_.reserve(request_count);
  }

  /// Blocks until all earlier requests have a size. Returns nullopt after set_failed().
  std::optional<int64_t> allocate(size_t index, int64_t size) {
    std::unique_lock lock(mutex_);
    if (has_failed_) return std::nullopt;  // An earlier request may have returned without writing.
    sizes_[index] = size;
    for (size_t i = offsets_.size(); i < sizes_.size() && sizes_[i] != kUnknownSize; ++i) {
      int64_t& file_size = file_sizes_[i % file_sizes_.size()];
      offsets_.push_back(file_size);
      file_size += sizes_[i];
    }
    if (offsets_.size() > index + 1) changed_.notify_all();
    changed_.wait(lock, [&] { return index < offsets_.size() || has_failed_; });
    return index < offsets_.size() ? std::optional(offsets_[index]) : std::nullopt;
  }

  void set_failed() {
    const std::lock_guard guard(mutex_);
    has_failed_ = true;
    changed_.notify_all();
  }

  [[nodiscard]] const std::vector<int64_t>& file_sizes() const { return file_sizes_; }

 private:
  static constexpr int64_t kUnknownSize = -1;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<int64_t> sizes_;
  std::vector<int64_t> offsets_;
  std::vector<int64_t> file_sizes_;
  bool has_failed_ = false;
};

}  // namespace

std::vector<int64_t> write_requests(const WriteRequests& requests, const Streams& streams,
                                    const ProgressCallback& on_progress) {
  const size_t file_count = requests.files.size();
  std::vector<int64_t> max_file_sizes(file_count);
  for (size_t i = 0; i < requests.sizes.size(); ++i) {
    max_file_sizes[i % file_count] += requests.sizes[i];
  }
  const bool is_direct = max_file_sizes[0] >= kMinDirectFileBytes;
  if (is_direct && !requests.is_compressed) {
    for (size_t i = 0; i < file_count; ++i) requests.files[i]->reserve(max_file_sizes[i]);
  }

  OffsetAllocator allocator(requests.sizes.size(), file_count);
  const auto write_request = [&](size_t index, TransferWorker& worker) {
    const std::span<std::byte> bytes = requests.fill(index, worker);
    const std::optional<int64_t> offset = allocator.allocate(index, std::ssize(bytes));
    if (!offset) return;
    requests.before_write(index, *offset, bytes);
    WritableFile& file = *requests.files[index % file_count];
    const int64_t direct_size = is_direct ? align_down(std::ssize(bytes)) : 0;
    if (direct_size > 0) file.write(*offset, bytes.first(direct_size), Access::kDirect);
    if (direct_size < std::ssize(bytes)) {
      file.write(*offset + direct_size, bytes.subspan(direct_size), Access::kCached);
    }
    add_progress(requests.sizes[index]);
  };
  run_transfers(requests.sizes.size(), requests.devices, streams, on_progress, write_request,
                requests.limits, [&] { allocator.set_failed(); });
  return allocator.file_sizes();
}

}  // namespace ckpt
