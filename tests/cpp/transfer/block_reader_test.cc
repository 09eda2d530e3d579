#include "transfer/block_reader.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <mutex>

namespace ckpt::test {
namespace {

/// One file in memory. Records the requests.
class MemoryBlockStore final : public BlockStore {
 public:
  struct Request {
    std::span<std::byte> buffer;
    Access access;
  };

  StorageLimits get_limits() override { return limits; }

  bool is_cached(const BlockRead& /*block*/, int64_t /*offset*/, int64_t /*size*/) override {
    return is_warm;
  }

  void read_range(const BlockRead& /*block*/, int64_t offset, std::span<std::byte> buffer,
                  int64_t min_size, Access access) override {
    if (access == Access::kDirect) {
      EXPECT_EQ((offset | buffer.size() | reinterpret_cast<uintptr_t>(buffer.data())) % 4096, 0);
    }
    EXPECT_GE(contents.copy(reinterpret_cast<char*>(buffer.data()), buffer.size(), offset),
              min_size);
    const std::lock_guard guard(mutex_);
    requests.push_back({buffer, access});
  }

  [[noreturn]] void throw_corrupt(const BlockRead& /*block*/,
                                  std::string_view problem) const override {
    throw Error(ErrorCode::kDamaged, std::string(problem));
  }

  std::string contents;
  StorageLimits limits;
  bool is_warm = false;
  std::vector<Request> requests;

 private:
  std::mutex mutex_;
};

class BlockReader : public ::testing::Test {
 protected:
  static constexpr int64_t kHeaderBytes = 123;

  /// Stores one byte tensor at an unaligned offset, and returns its blocks in reverse order.
  std::vector<BlockRead> make_blocks(int64_t block_count, int64_t block_bytes) {
    const int64_t size = block_count * block_bytes;
    store.contents.resize(kHeaderBytes + size);
    for (int64_t i = 0; i < size; i += 97) store.contents[kHeaderBytes + i] = static_cast<char>(i);
    actual.assign(size, '\1');
    destination = View::make_dense(actual.data(), {{0}, {size}}, 1);
    std::vector<BlockRead> blocks;
    for (int64_t begin = size - block_bytes; begin >= 0; begin -= block_bytes) {
      blocks.push_back(
          {.offset = kHeaderBytes + begin,
           .stored_size = block_bytes,
           .name = &name,
           .digest = compute_digest(&store.contents[kHeaderBytes + begin], block_bytes),
           .destination = &destination,
           .box = &destination.box,
           .begin = begin});
    }
    return blocks;
  }

  [[nodiscard]] bool is_restored() const { return actual == store.contents.substr(kHeaderBytes); }

  MemoryBlockStore store;
  std::string name = "w";
  std::string actual;
  View destination;
};

TEST_F(BlockReader, ColdSmallBlocksAreCoalescedIntoDirectRequests) {
  int64_t reported_bytes = 0;
  read_blocks(make_blocks(4000, 1000), store,
              {.on_progress = [&](int64_t byte_count) { reported_bytes += byte_count; }});
  EXPECT_TRUE(is_restored());
  EXPECT_EQ(reported_bytes, 4'000'000);
  EXPECT_EQ(store.requests.size(), 4);
  for (const auto& request : store.requests) EXPECT_EQ(request.access, Access::kDirect);
}

TEST_F(BlockReader, WarmLargeBlocksAreReadIntoTheirDestination) {
  store.is_warm = true;
  read_blocks(make_blocks(4, kBlockReadBytes), store, {});
  EXPECT_TRUE(is_restored());
  for (const auto& request : store.requests) {
    EXPECT_TRUE(request.buffer.data() >= destination.data &&
                request.buffer.data() < destination.data + actual.size());
  }
}

TEST_F(BlockReader, SharedBlocksAreReadThroughThePageCache) {
  std::vector<BlockRead> blocks = make_blocks(100, 1000);
  for (BlockRead& block : blocks) block.is_shared = true;
  read_blocks(blocks, store, {});
  EXPECT_TRUE(is_restored());
  ASSERT_EQ(store.requests.size(), 1);
  EXPECT_EQ(store.requests[0].access, Access::kCached);
}

TEST_F(BlockReader, LatencyBoundStorageGetsRequestsOfItsPreferredSize) {
  store.limits = {.request_bytes = 8 << 20, .concurrency = 2};
  for (const int64_t block_bytes : {int64_t{4096}, kBlockReadBytes}) {
    std::vector<BlockRead> blocks = make_blocks((20 << 20) / block_bytes, block_bytes);
    for (size_t i = 0; i < blocks.size(); i += 2) blocks[i].is_shared = true;
    store.requests.clear();
    read_blocks(blocks, store, {});
    EXPECT_TRUE(is_restored());
    EXPECT_EQ(store.requests.size(), 3);
  }
}

TEST_F(BlockReader, ShortReadOfLatencyBoundStorageUsesSmallerRequests) {
  store.limits = {.request_bytes = 8 << 20, .concurrency = 32};
  read_blocks(make_blocks((20 << 20) / kBlockReadBytes, kBlockReadBytes), store, {});
  EXPECT_TRUE(is_restored());
  EXPECT_EQ(store.requests.size(), 20);
}

TEST_F(BlockReader, CorruptBlockIsReportedOnEveryPath) {
  for (const bool is_warm : {false, true}) {
    for (const int64_t block_bytes : {int64_t{100}, kBlockReadBytes}) {
      store.is_warm = is_warm;
      const std::vector<BlockRead> blocks = make_blocks(4, block_bytes);
      store.contents[blocks[1].offset + 1] ^= 1;
      EXPECT_THROW(read_blocks(blocks, store, {}), Error);
      std::vector<int64_t> corrupt_offsets;
      read_blocks(blocks, store, {}, [&](const BlockRead& block, const Error& /*error*/) {
        corrupt_offsets.push_back(block.offset);
      });
      EXPECT_EQ(corrupt_offsets, std::vector{blocks[1].offset});
    }
  }
}

}  // namespace
}  // namespace ckpt::test
