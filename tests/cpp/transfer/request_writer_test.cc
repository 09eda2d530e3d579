#include "transfer/request_writer.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <condition_variable>
#include <thread>

#include "ckpt/base/error.h"

namespace ckpt::test {
namespace {

/// A file that blocks each write until all earlier bytes have been written.
class SequentialFile final : public WritableFile {
 public:
  void write(int64_t offset, std::span<const std::byte> bytes, Access access) override {
    if (access == Access::kDirect) {
      EXPECT_EQ((offset | bytes.size() | reinterpret_cast<uintptr_t>(bytes.data())) % 4096, 0);
    }
    std::unique_lock lock(mutex_);
    ASSERT_TRUE(appended_.wait_for(lock, std::chrono::seconds(20),
                                   [&] { return std::ssize(contents) == offset; }));
    contents.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
    appended_.notify_all();
  }
  void reserve(int64_t size) override { reserved_bytes = size; }
  void sync_and_close() override {}

  std::string contents;
  int64_t reserved_bytes = 0;

 private:
  std::mutex mutex_;
  std::condition_variable appended_;
};

class RequestWriter : public ::testing::Test {
 protected:
  static constexpr int64_t kRequestBytes = 64 << 10;
  static constexpr size_t kRequestCount = 60;

  // Request i holds the byte i. Earlier requests tend to be filled later.
  RequestWriter() {
    requests.sizes.assign(kRequestCount, kRequestBytes);
    requests.fill = [this](size_t index, TransferWorker& worker) {
      std::this_thread::sleep_for(std::chrono::milliseconds(7 - index % 8));
      if (index == failing_index) throw Error(ErrorCode::kIo, "fill failed");
      const std::span bytes(worker.buffer(), get_stored_size(index));
      std::ranges::fill(bytes, static_cast<std::byte>(index));
      return bytes;
    };
    requests.before_write = [this](size_t index, int64_t offset, std::span<std::byte>) {
      offsets[index] = offset;
    };
  }

  [[nodiscard]] size_t get_stored_size(size_t index) const {
    return requests.is_compressed ? (1 + index % 3) * kDirectAlignment : requests.sizes[index];
  }

  void expect_contents(std::span<const SequentialFile> files) const {
    std::vector<std::string> expected(files.size());
    for (size_t i = 0; i < kRequestCount; ++i) {
      EXPECT_EQ(offsets[i], expected[i % files.size()].size());
      expected[i % files.size()].append(get_stored_size(i), static_cast<char>(i));
    }
    for (size_t i = 0; i < files.size(); ++i) EXPECT_TRUE(files[i].contents == expected[i]);
  }

  WriteRequests requests;
  std::vector<int64_t> offsets = std::vector<int64_t>(kRequestCount);
  size_t failing_index = SIZE_MAX;
};

TEST_F(RequestWriter, WritesSequentialFileWithUnalignedEndAndReportsItsBytes) {
  SequentialFile file;
  requests.files = {&file};
  requests.sizes.back() = 5000;
  int64_t reported_bytes = 0;
  const std::vector<int64_t> sizes =
      write_requests(requests, {}, [&](int64_t byte_count) { reported_bytes += byte_count; });
  expect_contents({&file, 1});
  EXPECT_EQ(sizes, std::vector<int64_t>{std::ssize(file.contents)});
  EXPECT_EQ(reported_bytes, sizes[0]);
  EXPECT_EQ(file.reserved_bytes, sizes[0]);
}

TEST_F(RequestWriter, CompressedRequestsAreStripedInOrderWithoutGaps) {
  std::array<SequentialFile, 2> files;
  requests.files = {&files[0], &files[1]};
  requests.is_compressed = true;
  write_requests(requests, {}, {});
  expect_contents(files);
  EXPECT_EQ(files[0].reserved_bytes, 0);
}

TEST_F(RequestWriter, FailedRequestLeavesNoWriteWaitingForIt) {
  for (failing_index = 0; failing_index < 24; ++failing_index) {
    SequentialFile file;
    requests.files = {&file};
    EXPECT_THROW(write_requests(requests, {}, {}), Error);
    EXPECT_LE(file.contents.size(), failing_index * kRequestBytes);
  }
}

TEST(TransferBudget, ConcurrentTransfersShareIt) {
  constexpr int64_t kBufferBytes = 16 << 20;
  const auto count_workers = [](const std::function<void()>& first_task) {
    std::mutex mutex;
    std::set<TransferWorker*> workers;
    const auto run_task = [&](size_t task, TransferWorker& worker) {
      if (task == 0) first_task();
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
      const std::lock_guard guard(mutex);
      workers.insert(&worker);
    };
    run_transfers(200, {}, {}, {}, run_task, {.max_count = 64, .buffer_bytes = kBufferBytes});
    return std::ssize(workers);
  };
  int64_t concurrent_count = 0;
  const int64_t first_count =
      count_workers([&] { std::jthread([&] { concurrent_count = count_workers([] {}); }); });
  EXPECT_LE(first_count, kTransferMemoryBudget / kBufferBytes);
  EXPECT_LE(concurrent_count, 4);
  EXPECT_GT(count_workers([] {}), 4);
}

}  // namespace
}  // namespace ckpt::test
