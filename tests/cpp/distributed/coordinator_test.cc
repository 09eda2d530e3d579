#include <latch>
#include <thread>

#include "support/helpers.h"

namespace ckpt::test {
namespace {

using Messages = std::vector<std::string>;
using ::testing::Each;
using ::testing::Eq;

// The conformance suite for Coordinator. With one rank it tests LocalCoordinator.
class CoordinatorTest : public ::testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(, CoordinatorTest, ::testing::Values(1, 2, 5));

TEST_P(CoordinatorTest, ExchangeReturnsPerRankRepliesOfAnySize) {
  MemoryStore store;
  const auto errors = run_ranks(
      GetParam(),
      [](const Group& group) {
        const auto coordinator = create_coordinator(group, "test");
        for (const size_t size : {0, 3, 4 << 20, 9 << 20}) {
          const std::string message(size, static_cast<char>('a' + group.rank));
          EXPECT_TRUE(coordinator->exchange(message, [](Messages all) { return all; }) == message);
        }
        EXPECT_EQ(coordinator->exchange(
                      "", [](const Messages& all) { return Messages{std::to_string(all.size())}; }),
                  std::to_string(group.size));
        coordinator->finish();
      },
      &store);
  EXPECT_THAT(errors, Each(Eq(std::nullopt)));
  EXPECT_LT(store.largest_value, 8 << 20);
  EXPECT_LE(store.values.size(), 2 * GetParam());  // The owner and call count keys of each rank.
}

TEST_P(CoordinatorTest, InterruptThrowsFromProgress) {
  const auto errors = run_ranks(GetParam(), [](Group group) {
    group.interrupt = [] { throw Error(ErrorCode::kInterrupted, "stop"); };
    create_coordinator(group, "test")->on_progress(1);
  });
  EXPECT_THAT(errors, Each(::testing::Ne(std::nullopt)));
}

// Runs two rounds as a save or restore does, and propagates any error to the other ranks.
void run_operation(
    Group group, const std::string& name, double timeout,
    const std::function<void(Coordinator&)>& between_rounds = [](Coordinator&) {}) {
  group.timeout = Seconds(timeout);
  const auto coordinator = create_coordinator(group, name);
  try {
    coordinator->barrier();
    between_rounds(*coordinator);
    coordinator->barrier();
    coordinator->finish();
  } catch (const Error& error) {
    coordinator->fail(error);
    throw;
  }
}

TEST(StoreCoordinator, ErrorOnOneRankIsThrownOnAll) {
  for (const auto& error : run_ranks(3, [](const Group& group) {
         run_operation(group, "test", 60, [](Coordinator& c) {
           if (c.rank() == 1) throw Error(ErrorCode::kIo, "disk full");
         });
       })) {
    EXPECT_EQ(error->code(), ErrorCode::kIo);
    EXPECT_THAT(error->what(), HasSubstr("disk full"));
  }
}

TEST(StoreCoordinator, TimeoutReportsMissingRanksIncludingRankZero) {
  for (const int absent : {0, 1}) {
    const auto errors = run_ranks(5, [&](const Group& group) {
      if (group.rank != absent && group.rank != 3) run_operation(group, "test", 0.5);
    });
    for (const int rank : {2, 4}) {
      EXPECT_EQ(errors[rank]->code(), ErrorCode::kTimeout);
      EXPECT_THAT(errors[rank]->what(),
                  HasSubstr("ranks " + std::to_string(absent) + ", 3 never arrived"));
    }
  }
}

TEST(StoreCoordinator, TimeoutAppliesOnlyWithoutProgress) {
  for (const bool progressing : {true, false}) {
    const auto errors = run_ranks(3, [&](const Group& group) {
      run_operation(group, "test", 1, [&](Coordinator& c) {
        for (int i = 0; c.rank() == 2 && i < 250; ++i) {
          std::this_thread::sleep_for(std::chrono::milliseconds(10));
          c.on_progress(progressing ? 1 : 0);
        }
      });
    });
    for (const auto& error : errors) {
      ASSERT_EQ(error.has_value(), !progressing);
      if (error) {
        EXPECT_THAT(error->what(), HasSubstr("rank 2 stopped making progress"));
      }
    }
  }
}

TEST(StoreCoordinator, WaitingRanksLogMissingRanks) {
  std::vector<std::string> last_lines(3);
  run_ranks(3, [&](Group group) {
    group.log_interval = Seconds(0.2);
    group.log = [&, rank = group.rank](const std::string& line) { last_lines[rank] = line; };
    if (group.rank != 2) run_operation(group, "test", 1);
  });
  EXPECT_THAT(last_lines[0], HasSubstr("for rank 2"));
  EXPECT_THAT(last_lines[1], HasSubstr("for rank 2"));
}

TEST(StoreCoordinator, LateOrSkippedCallDoesNotJoinNextOperation) {
  for (const bool skips : {false, true}) {
    std::latch timed_out(1);
    const auto errors = run_ranks(2, [&](const Group& group) {
      if (group.rank == 1) timed_out.wait();
      if (group.rank == 0 || !skips) {
        EXPECT_EQ(catch_error([&] { run_operation(group, "first", 0.2); })->code(),
                  ErrorCode::kTimeout);
      }
      if (group.rank == 0) timed_out.count_down();
      run_operation(group, "second", 60);
    });
    EXPECT_THAT(errors, Each(Eq(std::nullopt)));
  }
}

TEST(StoreCoordinator, RestartedJobIgnoresStaleKeys) {
  for (const int stale_rank : {0, 1}) {
    MemoryStore store;
    // Only `stale_rank` had started an operation when the job exited. The other rank restarts
    // first.
    store.set("libckpt/2/0/owner/" + std::to_string(stale_rank), "a dead process");
    store.add("libckpt/2/0/calls/" + std::to_string(stale_rank), 1);
    const auto restart = [&](const Group& group) {
      if (group.rank == stale_rank) std::this_thread::sleep_for(std::chrono::milliseconds(100));
      for (int i = 0; i < 2; ++i) run_operation(group, "test", 20);
    };
    EXPECT_THAT(run_ranks(2, restart, &store), Each(Eq(std::nullopt)));
  }
}

TEST(StoreCoordinator, DifferentOperationsThrowOnAllRanks) {
  for (const auto& error : run_ranks(2, [](const Group& group) {
         run_operation(group, group.rank == 0 ? "save" : "restore", 60);
       })) {
    EXPECT_THAT(error->what(), HasSubstr("rank 0 began the save, and rank 1 the restore"));
  }
}

}  // namespace
}  // namespace ckpt::test
