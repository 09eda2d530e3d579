#include "formats/dcp/zstd_item_cache.h"

#include <zstd.h>

#include <algorithm>

#include "formats/torch/common.h"

namespace ckpt::torch_format {
namespace {

// Cache capacity for the small tensors that are read between two large ones.
constexpr int64_t kSpareBytes = 128 << 20;

std::string decompress_zstd(const std::string& bytes, int64_t expected_bytes, int64_t max_bytes) {
  const std::unique_ptr<ZSTD_DCtx, size_t (*)(ZSTD_DCtx*)> context(ZSTD_createDCtx(),
                                                                   ZSTD_freeDCtx);
  std::string result;
  ZSTD_inBuffer in{bytes.data(), bytes.size(), 0};
  ZSTD_outBuffer out{};
  while (in.pos < in.size || out.pos == out.size) {
    require(std::ssize(result) < max_bytes, "an item is larger than its tensor");
    result.resize(
        std::min<size_t>(std::max<size_t>(2 * result.size(), expected_bytes) + 4096, max_bytes));
    out = {result.data(), result.size(), out.pos};
    while (out.pos < out.size) {
      require(ZSTD_isError(ZSTD_decompressStream(context.get(), &out, &in)) == 0,
              "invalid zstd data");
      if (in.pos == in.size) break;
    }
  }
  result.resize(out.pos);
  if (expected_bytes == 0) result.shrink_to_fit();
  return result;
}

}  // namespace

void ZstdItemCache::reserve_for_tensor(int64_t bytes) {
  const std::lock_guard guard(mutex_);
  largest_tensor_ = std::max(largest_tensor_, bytes);
}

std::shared_ptr<ReadableFile> ZstdItemCache::open(BlobId stored, int64_t max_bytes) {
  const int64_t size = std::ssize(*get_decompressed(stored, 0, max_bytes));
  return make_memory_file(size, [this, stored, size] {
    const Path& path = blobs_.path(blobs_[stored].file);
    auto bytes = with_path_context(path, [&] { return get_decompressed(stored, size, size + 1); });
    if (std::ssize(*bytes) != size) throw_file_changed(path);
    return bytes;
  });
}

std::shared_ptr<const std::string> ZstdItemCache::get_decompressed(BlobId stored,
                                                                   int64_t expected_bytes,
                                                                   int64_t max_bytes) {
  const std::lock_guard guard(mutex_);
  if (const auto iterator = cache_.find(stored); iterator != cache_.end()) return iterator->second;
  for (; cached_bytes_ > kSpareBytes + 2 * largest_tensor_; order_.pop_front()) {
    cached_bytes_ -= std::ssize(*cache_.extract(order_.front()).mapped());
  }
  auto bytes = std::make_shared<const std::string>(
      decompress_zstd(blobs_.read_all(stored), expected_bytes, max_bytes));
  cached_bytes_ += std::ssize(*bytes);
  order_.push_back(stored);
  return cache_[stored] = std::move(bytes);
}

}  // namespace ckpt::torch_format
