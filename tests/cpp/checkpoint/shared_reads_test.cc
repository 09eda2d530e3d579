#include <array>
#include <condition_variable>
#include <deque>
#include <thread>

#include "checkpoint/restore.h"
#include "ckpt/formats/convert.h"
#include "ckpt/formats/open.h"
#include "distributed/ring_plan.h"
#include "support/faulty_file_system.h"
#include "support/helpers.h"

namespace ckpt::test {
namespace {

using namespace std::chrono_literals;
using ::testing::Each;
using ::testing::Eq;

/// Queues between ranks that are threads.
struct Network {
  std::mutex mutex;
  std::condition_variable arrived;
  std::map<std::pair<int, int>, std::deque<std::vector<std::byte>>> queues;
  std::chrono::milliseconds delay{0};
  int exchange_count = 0;
};

class Endpoint final : public Transport {
 public:
  Endpoint(Network& network, int rank) : network_(network), rank_(rank) {}

  void open() override {}

  void pass(int to, std::span<std::byte> out, int from, std::span<std::byte> in) override {
    std::this_thread::sleep_for(network_.delay);
    std::unique_lock lock(network_.mutex);
    ++network_.exchange_count;
    network_.queues[{rank_, to}].emplace_back(out.begin(), out.end());
    network_.arrived.notify_all();
    auto& queue = network_.queues[{from, rank_}];
    ASSERT_TRUE(network_.arrived.wait_for(lock, 60s, [&] { return !queue.empty(); }));
    ASSERT_EQ(queue.front().size(), in.size());
    std::ranges::copy(queue.front(), in.begin());
    queue.pop_front();
  }

 private:
  Network& network_;
  int rank_;
};

class SharedReads : public ::testing::Test {
 protected:
  SharedReads() { save_on_one_rank(make_single_tensor_state(saved.tensor()), path); }

  // Both ranks restore all of the tensor.
  std::vector<std::optional<Error>> restore_on_hosts(const std::array<std::string, 2>& hosts) {
    return run_ranks(2, [&](const Group& group) {
      IndexTensor target(saved.shape, 7);
      const State state = make_single_tensor_state(target.tensor());
      const auto coordinator = create_coordinator(group, "restore");
      Endpoint endpoint(network, group.rank);
      try {
        const auto source = open(path, files[group.rank]);
        Restore(*source, state, {}, *coordinator, {&endpoint, false, hosts[group.rank]})
            .fill_in_place();
        coordinator->barrier();
      } catch (const Error& error) {
        coordinator->fail(error);
        throw;
      }
      EXPECT_TRUE(target.values == saved.values);
    });
  }

  static constexpr int64_t kBytes = 128 << 20;
  TemporaryDirectory directory;
  Path path = directory.path / "c";
  IndexTensor saved{{kBytes / 4}};
  std::array<FaultyFileSystem, 2> files;
  Network network;
};

TEST_F(SharedReads, RanksOnOneHostExchangeNothing) {
  EXPECT_THAT(restore_on_hosts({"a", "a"}), Each(Eq(std::nullopt)));
  EXPECT_EQ(network.exchange_count, 0);
}

TEST_F(SharedReads, SlowStorageIsReadOnce) {
  for (FaultyFileSystem& rank_storage : files)
    rank_storage.before_read = [](int64_t) { std::this_thread::sleep_for(1s); };
  EXPECT_THAT(restore_on_hosts({"a", "b"}), Each(Eq(std::nullopt)));
  EXPECT_LT(files[0].bytes_read + files[1].bytes_read, kBytes * 21 / 20);
}

TEST_F(SharedReads, SlowNetworkFallsBackToStorage) {
  network.delay = 1s;
  EXPECT_THAT(restore_on_hosts({"a", "b"}), Each(Eq(std::nullopt)));
  EXPECT_EQ(network.exchange_count, 4);  // Two of the four rounds, on two ranks.
}

TEST_F(SharedReads, ReadErrorOnOneRankFailsAllRanksWithoutHanging) {
  files[1].before_read = [](int64_t size) {
    if (size > 100'000) throw Error(ErrorCode::kIo, "bad sector");
  };
  for (const auto& error : restore_on_hosts({"a", "b"}))
    EXPECT_THAT(error->what(), HasSubstr("bad sector"));
  for (const auto& [rank_pair, queue] : network.queues) EXPECT_TRUE(queue.empty());
}

class ExternalSharedReads : public ::testing::TestWithParam<std::string> {
 protected:
  ExternalSharedReads() {
    save_on_one_rank(make_single_tensor_state(saved.tensor()), directory.path / "native");
    convert(directory.path / "native", path, {.format = GetParam()});
  }

  // Forces a ring, in which each rank reads half of the tensor.
  std::vector<std::optional<Error>> restore_in_ring() {
    return run_ranks(2, [&](const Group& group) {
      IndexTensor target(saved.shape, 7);
      const State state = make_single_tensor_state(target.tensor());
      const auto coordinator = create_coordinator(group, "restore");
      Endpoint endpoint(network, group.rank);
      const auto source = open(path, files[group.rank]);
      Restore(*source, state, {}, *coordinator, {&endpoint, true}).fill_in_place();
      EXPECT_TRUE(target.values == saved.values);
    });
  }

  static constexpr int64_t kBytes = 6 << 20;
  TemporaryDirectory directory;
  Path path = directory.path / "c";
  IndexTensor saved{{kBytes / 4}};
  std::array<FaultyFileSystem, 2> files;
  Network network;
};

INSTANTIATE_TEST_SUITE_P(, ExternalSharedReads,
                         ::testing::Values("safetensors", "torch", "dcp", "hdf5"),
                         [](const auto& info) { return info.param; });

TEST_P(ExternalSharedReads, StorageIsReadOnce) {
  EXPECT_THAT(restore_in_ring(), Each(Eq(std::nullopt)));
  EXPECT_LT(files[0].bytes_read + files[1].bytes_read, kBytes * 11 / 10);
}

TEST_P(ExternalSharedReads, FailedReadOnOneRankIsNotForwardedAsData) {
  files[1].before_read = [](int64_t size) {
    if (size >= 512 << 10) throw Error(ErrorCode::kIo, "bad sector");
  };
  const auto errors = restore_in_ring();
  EXPECT_EQ(errors[0], std::nullopt);
  EXPECT_THAT(errors[1].value().what(), HasSubstr("bad sector"));
}

TEST(Rings, JoinOnlyRanksThatNeedTheSameBlocks) {
  std::vector<std::vector<BlockSet>> block_sets;
  std::vector<std::string> hosts;
  for (int rank = 0; rank < 4096; ++rank) {
    block_sets.push_back(
        {{0, static_cast<uint64_t>(rank % 8), 1 << 30}, {1, static_cast<uint64_t>(rank), 1 << 30}});
    hosts.push_back(std::to_string(rank / 8));
  }
  const std::vector<Ring> rings = plan_rings(block_sets, hosts, /*forced=*/false)[3];
  ASSERT_EQ(rings.size(), 1);
  EXPECT_EQ(std::tuple(rings[0].size, rings[0].previous, rings[0].next), std::tuple(512, 4091, 11));
  EXPECT_EQ(rings[0].tensors, Dims{0});
}

}  // namespace
}  // namespace ckpt::test
