#include <random>

#include "ckpt/ckpt.h"
#include "support/helpers.h"

namespace ckpt::test {
namespace {

using ::testing::ElementsAre;

std::string get_error_message(const std::function<void()>& action) {
  const std::optional<Error> error = catch_error(action);
  return error ? error->what() : "no error";
}

enum class Phase : uint8_t { kWarmUp, kDecay };

struct Values {
  std::vector<float> weights = std::vector<float>(6);
  int64_t step = 0;
  uint64_t seed = 0;
  Phase phase = Phase::kWarmUp;
  std::string bytes;
  std::optional<double> best = 1;
  std::map<std::string, std::vector<std::pair<int, bool>>> history;
  std::mt19937 engine;

  TrainState make_state() {
    TrainState result;
    result.add("weights", Buffer(weights.data(), {2, 3})).add("step", step).add("phase", phase);
    result.add("bytes", bytes).add("best", best).add("history", history);
    result.add("data", TrainState().add("seed", seed).add("engine", engine));
    return result;
  }

  bool operator==(const Values&) const = default;
};

TEST(TrainState, RestoreReturnsValuesAtSaveTime) {
  const TemporaryDirectory directory;
  Values values;
  const TrainState state = values.make_state();
  values.weights.assign({1, 2, 3, 4, 5, 6});
  values.step = -7;
  values.seed = UINT64_MAX;
  values.phase = Phase::kDecay;
  values.bytes = "\xff\xfe";
  values.best.reset();
  values.history["a/b"] = {{1, true}, {2, false}};
  values.engine.discard(5);
  const Values expected = values;

  save(state, directory.path / "now");
  const PendingSave pending = save_async(state, directory.path / "later", {.compress = true});
  values.weights[0] = values.step = 9;
  pending.result();
  for (const char* name : {"now", "later"}) {
    Values target;
    restore(target.make_state(), directory.path / name);
    EXPECT_TRUE(target == expected) << name;
  }
}

TEST(TrainState, TypeMismatchThrowsBeforeModifyingTarget) {
  const TemporaryDirectory directory;
  float weight = 1;
  int step = 300;
  save(TrainState().add("w", Buffer(&weight, {})).add("step", step), directory.path);
  weight = 2;
  const auto get_restore_error = [&](auto&& value) {
    return get_error_message([&] {
      restore(TrainState().add("w", Buffer(&weight, {})).add("step", value), directory.path);
    });
  };
  EXPECT_THAT(get_restore_error(uint8_t{}), HasSubstr("\"step\" was saved as 300, but"));
  EXPECT_THAT(get_restore_error(std::string()), HasSubstr("the target value is text"));
  EXPECT_THAT(get_restore_error(std::vector<Buffer>()), HasSubstr("the target value is empty"));
  EXPECT_EQ(weight, 2);

  double wide = 0;
  EXPECT_THAT(get_error_message([&] {
                restore(Buffer(&wide, {}), directory.path, {.cast = true, .select = "w"});
              }),
              HasSubstr("cannot be cast"));
}

TEST(TrainState, NestedValuesAreMatchedByName) {
  const TemporaryDirectory directory;
  int a = 1;
  int b = 2;
  save(TrainState().add("data", TrainState().add("a", a).add("b", b)), directory.path);
  a = b = 0;
  TrainState data;
  data.add("a", a).add("c", b);
  TrainState state;
  state.add("data", data);
  EXPECT_THAT(get_error_message([&] { restore(state, directory.path); }),
              HasSubstr("missing \"data/c\""));
  const RestoreReport report = restore(state, directory.path, {.strict = false});
  EXPECT_EQ(a, 1);
  EXPECT_THAT(report.restored, ElementsAre("data/a"));
  EXPECT_THAT(report.skipped, ElementsAre("data/b"));
}

TEST(TrainState, InvalidEntriesThrow) {
  const TemporaryDirectory directory;
  float value = 0;
  const auto get_save_error = [&](const Buffer& buffer) {
    return get_error_message([&] { save(TrainState().add("w", buffer), directory.path); });
  };
  EXPECT_THAT(get_save_error(Buffer(&value, {-1})), HasSubstr("shape [-1]"));
  EXPECT_THAT(get_save_error(Buffer(&value, {INT64_MAX, 2})), HasSubstr("no memory has the shape"));
  EXPECT_THAT(get_save_error(Buffer(&value, DType{"rgb", 3}, {1})), HasSubstr("3 bytes"));
  EXPECT_THAT(get_save_error(Buffer(nullptr, get_dtype<float>(), {1})), HasSubstr("no memory"));
  EXPECT_THAT(get_save_error(Buffer(&value, {1}).shard_of({4}, {4})), HasSubstr("does not fit"));
  EXPECT_THAT(get_error_message([&] { TrainState().add("a", value).add("a", value); }),
              HasSubstr("already has \"a\""));
  TrainState loop;
  loop.add("loop", loop);
  EXPECT_THAT(get_error_message([&] { save(loop, directory.path); }), HasSubstr("contains itself"));
}

TEST(TrainState, ShardsAndPerRankValuesRoundTrip) {
  const TemporaryDirectory directory;
  const auto errors = run_ranks(2, [&](const Group& group) {
    std::vector<int32_t> rows{10 * group.rank, 10 * group.rank + 1};
    int position = group.rank + 5;
    TrainState state;
    state.add("w", Buffer(rows.data(), {1, 2}).shard_of({2, 2}, {group.rank, 0}))
        .add("position", per_rank(position));
    save(state, directory.path, {.group = group});
    position = 0;
    restore(state, directory.path, {.group = group});
    EXPECT_EQ(position, group.rank + 5);
  });
  for (const auto& error : errors) EXPECT_FALSE(error) << error->what();

  std::vector<int32_t> full_tensor(4);
  int position = 0;
  TrainState state;
  state.add("w", Buffer(full_tensor.data(), {2, 2})).add("position", position);
  EXPECT_THAT(get_error_message([&] { restore(state, directory.path); }), HasSubstr("per_rank"));
  restore(state, directory.path, {.per_rank = {{"*", PerRankPolicy::kRank0}}});
  EXPECT_THAT(full_tensor, ElementsAre(0, 1, 10, 11));
  EXPECT_EQ(position, 5);
}

TEST(TrainState, ManagerRetainsAndRestoresSteps) {
  const TemporaryDirectory directory;
  int64_t step = 0;
  TrainState state;
  state.add("step", step);
  Manager manager(directory.path, {.retention = {.keep = 2}});
  EXPECT_EQ(manager.restore_latest(state), std::nullopt);
  for (step = 1; step <= 3; ++step) manager.save(step, state);
  manager.wait();
  EXPECT_THAT(manager.steps(), ElementsAre(2, 3));
  EXPECT_EQ(manager.restore_latest(state), 3);
  EXPECT_EQ(step, 3);
  EXPECT_THAT(manager.restore(state, 2).restored, ElementsAre("step"));
  EXPECT_EQ(step, 2);
}

}  // namespace
}  // namespace ckpt::test
