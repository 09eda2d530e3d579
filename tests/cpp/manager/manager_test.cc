#include "ckpt/manager/manager.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <thread>

#include "ckpt/ckpt.h"
#include "ckpt/formats/open.h"
#include "support/faulty_file_system.h"
#include "support/helpers.h"
#include "support/real_s3.h"
#include "support/simulated_storage.h"

namespace ckpt::test {
namespace {

using ::testing::ElementsAre;
using ::testing::UnorderedElementsAre;

ManagerOptions make_options(std::optional<int64_t> keep) {
  return {.retention = {.keep = keep}, .reuse = true, .group = {.log = [](const auto&) {}}};
}

// A state whose weights all have one value.
struct Model {
  Model() { state.add("weights", Buffer(weights.data(), {std::ssize(weights)})); }

  PendingSave save_step(Manager& manager, int64_t step, std::optional<float> value = {}) {
    std::ranges::fill(weights, value.value_or(static_cast<float>(step)));
    return manager.save(step, state);
  }

  // Returns the restored step, after checking that the weights are the ones saved with it.
  std::optional<int64_t> restore_latest(Manager& manager) {
    const std::optional<int64_t> step = manager.restore_latest(state);
    if (step) {
      EXPECT_THAT(weights, ::testing::Each(static_cast<float>(*step)));
    }
    return step;
  }

  std::vector<float> weights = std::vector<float>(100);
  TrainState state;
};

class ManagerOnBackend : public ::testing::TestWithParam<std::string> {
 protected:
  SimulatedStorage backend{GetParam()};
  bool is_s3 = GetParam() == "S3";
  Storage& storage = is_s3 ? get_default_storage() : backend.get();
  // Unique to the test, because the record of the steps that were read is per process.
  const TemporaryDirectory temporary;
  const Path directory =
      is_s3 ? make_s3_directory(temporary) : Path("/bucket") / temporary.path.filename();
  Model model;
};

class ManagerOnSimulatedBackend : public ManagerOnBackend {};

INSTANTIATE_TEST_SUITE_P(All, ManagerOnSimulatedBackend, ::testing::ValuesIn(kSimulatedBackends),
                         [](const auto& info) { return info.param; });
INSTANTIATE_TEST_SUITE_P(All, ManagerOnBackend,
                         ::testing::ValuesIn(add_s3_backend(kSimulatedBackends)),
                         [](const auto& info) { return info.param; });

TEST_P(ManagerOnBackend, RetentionDeletesOnlyOwnedStepsAndKeepsStepWithoutNan) {
  Manager first(directory, make_options(2), storage);
  EXPECT_EQ(model.restore_latest(first), std::nullopt);
  for (const int step : {1, 2, 3}) model.save_step(first, step);
  EXPECT_THAT(first.steps(), ElementsAre(2, 3));

  Manager second(directory, make_options(1), storage);
  EXPECT_THROW(model.save_step(second, 3), Error);
  for (const int step : {4, 5}) model.save_step(second, step);
  EXPECT_THAT(second.steps(), ElementsAre(2, 3, 5));

  EXPECT_EQ(model.restore_latest(second), 5);
  for (const int step : {6, 7}) model.save_step(second, step, NAN);
  second.close();
  EXPECT_THAT(storage.list_directory(directory), UnorderedElementsAre("step-5", "step-7"));
}

TEST_P(ManagerOnBackend, RollbackMovesLaterSteps) {
  Manager manager(directory, make_options({}), storage);
  for (const int step : {1, 2, 3}) model.save_step(manager, step);
  manager.restore(model.state, 1);
  model.save_step(manager, 2, 20).result();
  EXPECT_THAT(storage.list_directory(directory),
              UnorderedElementsAre("step-1", "step-2", "step-2.rolled-back", "step-3.rolled-back"));
  EXPECT_TRUE(open(directory / "step-3.rolled-back", storage)->verify({}).empty());
}

TEST_P(ManagerOnBackend, RestoreLatestMovesCorruptStep) {
  Manager manager(directory, make_options({}), storage);
  for (const int step : {1, 2}) model.save_step(manager, step).result();
  storage.remove_file(manager.path(2) / "manifest.libckpt");
  EXPECT_EQ(model.restore_latest(manager), 1);
  model.save_step(manager, 2).result();
  EXPECT_THAT(storage.list_directory(directory),
              UnorderedElementsAre("step-1", "step-2", "step-2.damaged"));
}

// From the chosen change on, every change fails, as if the process had been killed there.
TEST_P(ManagerOnSimulatedBackend, InterruptionAtAnyChangeKeepsDurableStepAndRestartCleansUp) {
  for (int change_count = 0;; ++change_count) {
    SCOPED_TRACE(change_count);
    SimulatedStorage interrupted(GetParam());
    std::atomic<int> remaining_count = change_count;
    interrupted.set_before_change([&] {
      if (remaining_count-- <= 0) throw Error(ErrorCode::kIo, "injected failure");
    });
    int64_t durable_step = 0;
    Manager manager(directory, make_options(1), interrupted.get());
    while (durable_step < 2 &&
           !catch_error([&] { model.save_step(manager, durable_step + 1).result(); })) {
      ++durable_step;
    }

    interrupted.set_before_change([] {});
    interrupted.disable_exclusion();  // The leases of the interrupted writer have expired.
    Manager restarted(directory, make_options(1), interrupted.get());
    const int64_t restored_step = model.restore_latest(restarted).value_or(0);
    EXPECT_GE(restored_step, durable_step);
    for (int64_t step = restored_step + 1; step <= 3; ++step) model.save_step(restarted, step);
    restarted.close();
    EXPECT_THAT(restarted.steps(), ElementsAre(3));
    EXPECT_THAT(interrupted.get().list_directory(directory), ElementsAre("step-3"));
    if (remaining_count >= 0 || HasFailure()) break;
  }
}

TEST(Manager, OldStepRemainsDuringSlowSave) {
  const TemporaryDirectory directory;
  std::atomic<bool> may_write = true;
  FaultyFileSystem file_system;
  file_system.before = [&](std::string_view call, const Path&) {
    while (call == "write" && !may_write) std::this_thread::yield();
  };
  Model model;
  Manager manager(directory.path, make_options(1), file_system);
  model.save_step(manager, 1).result();
  may_write = false;
  model.save_step(manager, 2);
  EXPECT_THAT(Manager(directory.path).steps(), ElementsAre(1));
  may_write = true;
  EXPECT_THAT(manager.steps(), ElementsAre(2));
}

TEST(Manager, ExceptionOnOneRankFailsNextSaveOfOtherRank) {
  const TemporaryDirectory directory;
  const auto errors = run_ranks(2, [&](Group group) {
    const int rank = group.rank;
    Model model;
    Manager manager(directory.path, {.group = std::move(group)});
    model.restore_latest(manager);
    if (rank == 1) throw Error(ErrorCode::kDevice, "training failed");
    // A process has one background save at a time, so only rank 0 starts one.
    model.save_step(manager, 1).result();
  });
  ASSERT_TRUE(errors[0].has_value());
  EXPECT_EQ(errors[0]->code(), ErrorCode::kInterrupted);
  EXPECT_THAT(errors[0]->what(), HasSubstr("rank 1 closed its Manager"));
}

}  // namespace
}  // namespace ckpt::test
