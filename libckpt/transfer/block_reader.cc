#include "transfer/block_reader.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <set>
#include <utility>

#include "base/parallel.h"
#include "codec/planes.h"
#include "tensor/strided_copy.h"
#include "transfer/limits.h"
#include "transfer/ring_reader.h"

namespace ckpt {
namespace {

// A request of this size is still in the CPU cache when its blocks are checked and copied.
constexpr int64_t kShortRequestBytes = (1 << 20) + kDirectAlignment;
// Maximum decoded bytes per request, relative to its stored size. Bounds the duration of a task
// with highly compressed blocks, because cancellation is checked only between tasks.
constexpr int64_t kMaxRequestExpansion = 4;
// From this total size on, requests fill a worker's buffer, which hides more storage latency.
constexpr int64_t kLongReadBytes = 256 << 20;
// The same for GPU destinations, where each request also costs a driver call and a wait.
constexpr int64_t kLongGpuReadBytes = 32 << 20;
// Reading a gap up to this size is cheaper than another request.
constexpr int64_t kMaxReadGapBytes = 32 << 10;
// From this block size on, a separate system call costs less than a second copy.
constexpr int64_t kMinZeroCopyBytes = 32 << 10;

using Blocks = std::span<const BlockRead>;

int64_t get_end_offset(Blocks blocks) {
  return std::ranges::max_element(blocks, {}, &BlockRead::end_offset)->end_offset();
}

/// Partitions sorted `blocks` into requests that span at most `request_bytes` of one file.
std::vector<Blocks> coalesce_blocks(Blocks blocks, int64_t request_bytes = kShortRequestBytes,
                                    int64_t max_gap_bytes = kMaxReadGapBytes) {
  std::vector<Blocks> requests;
  for (size_t first = 0, next = 1; first < blocks.size(); first = next++) {
    const int64_t limit = align_down(blocks[first].offset) + request_bytes;
    int64_t end = blocks[first].end_offset();
    int64_t decoded_bytes = blocks[first].size();
    for (; next < blocks.size() && decoded_bytes < kMaxRequestExpansion * request_bytes; ++next) {
      const BlockRead& block = blocks[next];
      if (block.file != blocks[first].file || block.is_shared != blocks[first].is_shared ||
          block.offset > end + max_gap_bytes || block.end_offset() > limit) {
        break;
      }
      end = std::max(end, block.end_offset());
      decoded_bytes += block.size();
    }
    requests.push_back(blocks.subspan(first, next - first));
  }
  return requests;
}

/// Returns the host address at which the decompressed `block` belongs unchanged, or null.
std::byte* find_contiguous_target(const BlockRead& block) {
  const View* destination = block.destination;
  if (destination == nullptr || destination->device.is_gpu() || block.layout != nullptr ||
      block.size() < kMinZeroCopyBytes) {
    return nullptr;
  }
  if (destination->box == *block.box) {
    return destination->is_dense() ? destination->data + block.begin : nullptr;
  }
  const int element_size = destination->element_size;
  std::byte* target = nullptr;
  int64_t size = 0;
  for (const Box& box : split_range(*block.box, block.begin / element_size,
                                    (block.begin + block.size()) / element_size)) {
    if (intersect(box, destination->box) != box) return nullptr;
    const View view = destination->slice(box);
    if (target == nullptr) target = view.data;
    if (!view.is_dense() || view.data != target + size) return nullptr;
    size += view.bytes();
  }
  return target;
}

// memcpy() with a hint not to keep `source` in the CPU caches. The next direct read into a buffer
// that is still cached must first invalidate each line, which can halve its speed.
void copy_non_temporal(std::byte* destination, const std::byte* source, int64_t size) {
  constexpr int64_t kLineBytes = 64;
  constexpr int64_t kStepBytes = 4 * kLineBytes;
  constexpr int64_t kPrefetchDistance = 4096;
  int64_t offset = 0;
  for (; offset + kPrefetchDistance + kStepBytes <= size; offset += kStepBytes) {
    for (int64_t line = 0; line < kStepBytes; line += kLineBytes) {
      __builtin_prefetch(source + offset + kPrefetchDistance + line, 0, 0);
    }
    std::memcpy(destination + offset, source + offset, kStepBytes);
  }
  std::memcpy(destination + offset, source + offset, size - offset);
}

void decode_strided_block(const BlockRead& block, std::byte* stored_bytes, TransferWorker& worker) {
  const auto& [strides, swap_width, sign_flips] = *block.layout;
  const View destination = block.destination->slice(*block.box);
  const View stored{stored_bytes, *block.box, strides, destination.element_size, Device::host()};
  if (!destination.device.is_gpu() && swap_width == 0 && sign_flips == 0) {
    return copy_strided(destination, stored);
  }
  worker.wait();  // For pending copies out of the scratch buffer.
  const std::span packed(worker.get_scratch_buffer(), stored.bytes());
  copy_strided(View::make_dense(packed.data(), stored.box, stored.element_size), stored);
  swap_bytes(packed, swap_width);
  flip_signs(packed, stored.element_size, sign_flips);
  worker.scatter(packed.data(), stored.box, 0, stored.bytes(), destination);
}

/// Executes one request: a run of nearby blocks that fits the worker's buffer.
class RequestReader {
 public:
  RequestReader(BlockStore& store, TransferWorker& worker, Blocks request)
      : store_(store),
        worker_(worker),
        request_(request),
        buffer_offset_(align_down(request[0].offset)) {
    worker_.wait();
  }

  /// Chooses between the page cache and direct I/O. `is_warm` skips the query of the page cache.
  void read_request(bool is_warm) {
    const BlockRead& first = request_[0];
    if (!is_warm && !first.is_shared &&
        !store_.is_cached(first, buffer_offset_, get_end_offset(request_) - buffer_offset_)) {
      return read_once(Access::kDirect);
    }
    if (first.destination != nullptr && first.destination->device.is_gpu() && !first.is_shared) {
      for (const Blocks blocks : coalesce_blocks(request_)) read_cached(blocks);
    } else {
      read_cached(request_);
    }
    flush_gpu_copy();
  }

  /// Reads the request with a single call of the store.
  void read_once(Access access) {
    read_staged(request_, access);
    flush_gpu_copy();
  }

 private:
  [[nodiscard]] std::byte* get_staged_bytes(const BlockRead& block) const {
    return worker_.buffer() + (block.offset - buffer_offset_);
  }

  bool check_block(const BlockRead& block, const std::byte* bytes) {
    store_.update_checksum(block, bytes);
    return !block.digest || compute_digest(bytes, block.stored_size) == *block.digest;
  }

  void read_cached(Blocks blocks) {
    size_t first_unread = 0;
    for (size_t i = 0; i < blocks.size(); ++i) {
      if (!try_read_rows(blocks[i]) && !try_read_zero_copy(blocks[i])) continue;
      read_staged(blocks.subspan(first_unread, i - first_unread), Access::kCached);
      first_unread = i + 1;
    }
    read_staged(blocks.subspan(first_unread), Access::kCached);
  }

  bool try_read_rows(const BlockRead& block) {
    const auto [size, stride] = block.rows;
    if (stride == 0) return false;
    for (int64_t offset = 0; offset < block.stored_size; offset += stride) {
      store_.read_range(block, block.offset + offset,
                        {get_staged_bytes(block) + offset, static_cast<size_t>(size)}, size,
                        Access::kCached);
    }
    copy_to_destination(block);
    return true;
  }

  // Leaves a digest mismatch to read_staged(), because overlapping destinations can cause one too.
  bool try_read_zero_copy(const BlockRead& block) {
    std::byte* target = block.is_compressed() ? nullptr : find_contiguous_target(block);
    if (target == nullptr) return false;
    store_.read_range(block, block.offset, {target, static_cast<size_t>(block.stored_size)},
                      block.stored_size, Access::kCached);
    return check_block(block, target);
  }

  void read_staged(Blocks blocks, Access access) {
    if (blocks.empty()) return;
    // Cached reads are not padded, so that they never overwrite a block that has been checked.
    const bool is_direct = access == Access::kDirect;
    const int64_t begin = is_direct ? align_down(blocks[0].offset) : blocks[0].offset;
    const int64_t end = get_end_offset(blocks);
    store_.read_range(blocks[0], begin,
                      {worker_.buffer() + (begin - buffer_offset_),
                       static_cast<size_t>((is_direct ? align_up(end) : end) - begin)},
                      end - begin, access);
    for (const BlockRead& block : blocks) {
      std::byte* bytes = get_staged_bytes(block);
      if (std::byte* target = block.is_compressed() ? nullptr : find_contiguous_target(block)) {
        copy_non_temporal(target, bytes, block.stored_size);
        if (check_block(block, target)) continue;
      }
      if (!check_block(block, bytes)) store_.reread_block(block, bytes);
      if (block.destination != nullptr) copy_to_destination(block);
    }
  }

  // Consecutive unencoded blocks of one GPU view are merged into one copy.
  void copy_to_destination(const BlockRead& block) {
    if (!block.destination->device.is_gpu() || block.is_compressed() || block.layout != nullptr) {
      return decode_block(block, get_staged_bytes(block), store_, worker_);
    }
    if (gpu_copy_ && block.destination == gpu_copy_->destination && block.box == gpu_copy_->box &&
        block.begin == gpu_copy_->begin + gpu_copy_->stored_size &&
        block.offset == gpu_copy_->end_offset()) {
      gpu_copy_->stored_size += block.stored_size;
      return;
    }
    flush_gpu_copy();
    gpu_copy_ = block;
  }

  void flush_gpu_copy() {
    if (gpu_copy_) decode_block(*gpu_copy_, get_staged_bytes(*gpu_copy_), store_, worker_);
    gpu_copy_.reset();
  }

  BlockStore& store_;
  TransferWorker& worker_;
  Blocks request_;
  int64_t buffer_offset_;  // The file offset of the first byte of the worker's buffer.
  std::optional<BlockRead> gpu_copy_;
};

/// Estimates by sampling whether all requests copy from the page cache to host memory.
bool is_warm_read(const std::vector<Blocks>& requests, BlockStore& store) {
  constexpr size_t kSampleCount = 32;
  for (size_t i = 0; i < requests.size(); i += requests.size() / kSampleCount + 1) {
    const BlockRead& block = requests[i][0];
    if (block.destination == nullptr || block.destination->device.is_gpu() ||
        !store.is_cached(block, block.offset, block.stored_size)) {
      return false;
    }
  }
  return true;
}

void sort_by_location(std::vector<BlockRead>& blocks) {
  if (std::ranges::is_sorted(blocks, {}, &BlockRead::location)) return;
  std::ranges::sort(blocks, {}, &BlockRead::location);
}

}  // namespace

void BlockStore::reread_block(const BlockRead& block, std::byte* bytes) {
  read_range(block, block.offset, {bytes, static_cast<size_t>(block.stored_size)},
             block.stored_size, Access::kCached);
  if (compute_digest(bytes, block.stored_size) == block.digest) return;
  throw_corrupt(block, fmt::format("is corrupt: bytes {}..{} do not match their digest",
                                   block.offset, block.end_offset()));
}

void decode_block(const BlockRead& block, std::byte* stored_bytes, const BlockStore& store,
                  TransferWorker& worker) {
  if (block.layout != nullptr) return decode_strided_block(block, stored_bytes, worker);
  std::byte* bytes = stored_bytes;
  if (block.is_compressed()) {
    worker.wait();  // For pending copies out of the scratch buffer.
    std::byte* scratch = worker.get_scratch_buffer();
    std::byte* target = find_contiguous_target(block);
    bytes = target != nullptr ? target : scratch;
    if (!decompress_planes(
            {stored_bytes, static_cast<size_t>(block.stored_size)}, block.destination->element_size,
            {bytes, static_cast<size_t>(block.size())}, scratch + kMaxBlockReadBytes)) {
      store.throw_corrupt(block, "has a malformed compressed block");
    }
    if (target != nullptr) return;
  }
  worker.scatter(bytes, *block.box, block.begin, block.size(), *block.destination);
}

void check_on_disk(std::vector<BlockRead> blocks, BlockStore& store, TransferWorker& worker) {
  sort_by_location(blocks);
  const int64_t request_bytes =
      is_latency_bound(store.get_limits()) ? StagingBuffer::kBytes : kShortRequestBytes;
  for (const Blocks request : coalesce_blocks(blocks, request_bytes)) {
    RequestReader(store, worker, request).read_once(Access::kDirect);
  }
}

void read_blocks(std::vector<BlockRead> blocks, BlockStore& store, const ReadOptions& options,
                 const BlockErrorHandler& on_corruption) {
  sort_by_location(blocks);
  if (options.peers != nullptr) {
    blocks = read_in_rings(blocks, store, options);
    sort_by_location(blocks);
  }
  std::set<Device> devices;
  int64_t total_bytes = 0;
  bool uses_scratch_buffer = false;
  for (const BlockRead& block : blocks) {
    if (block.destination != nullptr) devices.insert(block.destination->device);
    total_bytes += block.stored_size;
    uses_scratch_buffer |= block.is_compressed() || block.layout != nullptr;
  }
  if (blocks.empty()) return;
  const StorageLimits storage_limits = store.get_limits();
  const bool is_remote = is_latency_bound(storage_limits);
  std::vector<Blocks> requests = coalesce_blocks(blocks);
  const bool is_warm = !is_remote && is_warm_read(requests, store);
  const bool uses_gpu = std::ranges::any_of(devices, &Device::is_gpu);
  if (is_remote) {
    // Without a page cache, shared and unshared blocks can be in one request.
    for (BlockRead& block : blocks) block.is_shared = false;
    // A short read, such as one message of a ring, is spread over more connections.
    const int64_t request_bytes =
        std::clamp(total_bytes / storage_limits.concurrency, kShortRequestBytes,
                   choose_buffer_bytes(storage_limits));
    requests = coalesce_blocks(blocks, request_bytes, /*max_gap_bytes=*/request_bytes / 4);
  } else if (!is_warm && total_bytes >= (uses_gpu ? kLongGpuReadBytes : kLongReadBytes)) {
    requests = coalesce_blocks(blocks, StagingBuffer::kBytes);
  }
  WorkerLimits limits = choose_worker_limits(storage_limits, requests.size(), uses_scratch_buffer);
  // Warm reads never block, so more threads than CPUs would only evict each other's cache lines.
  if (is_warm) limits.max_count = std::max<size_t>(get_cpu_worker_count(), 2);

  const auto try_read = [&](Blocks request, TransferWorker& worker) -> std::optional<Error> {
    try {
      RequestReader reader(store, worker, request);
      is_remote ? reader.read_once(Access::kCached) : reader.read_request(is_warm);
    } catch (const Error& error) {
      if (!on_corruption || error.code() != ErrorCode::kDamaged) throw;
      return error;
    }
    return std::nullopt;
  };
  const auto run_task = [&](size_t index, TransferWorker& worker) {
    const bool is_corrupt = try_read(requests[index], worker).has_value();
    for (const BlockRead& block : requests[index]) {
      add_progress(block.stored_size);
      if (!is_corrupt) continue;
      if (const auto error = try_read({&block, 1}, worker)) on_corruption(block, *error);
    }
  };
  run_transfers(requests.size(), devices, options.streams, options.on_progress, run_task, limits);
}

}  // namespace ckpt
