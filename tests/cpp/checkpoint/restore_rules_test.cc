#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <limits>

#include "checkpoint/adapters.h"
#include "checkpoint/casts.h"
#include "ckpt/ckpt.h"
#include "support/helpers.h"

namespace ckpt::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::ThrowsMessage;

TEST(SelectGeneratorStates, ListOfAllGpusIsIndexedByOrdinal) {
  EXPECT_THAT(select_generator_states(4, {{2}}), ElementsAre(2));
  EXPECT_THAT(select_generator_states(4, {{3}, {1}}), ElementsAre(3, 1));
}

TEST(SelectGeneratorStates, ListOfOneRankIsIndexedByPosition) {
  EXPECT_THAT(select_generator_states(1, {{2}}), ElementsAre(0));
  EXPECT_THAT(select_generator_states(2, {{1}, {0}}), ElementsAre(0, 1));
  EXPECT_THAT(select_generator_states(2, {}), IsEmpty());
}

TEST(CheckCastValue, ValueBeyondRoundingLimitThrows) {
  const DType half{"float16", 2};
  EXPECT_NO_THROW(check_cast_value(65519, half, "w"));
  EXPECT_NO_THROW(check_cast_value(std::numeric_limits<double>::infinity(), half, "w"));
  EXPECT_THAT([&] { check_cast_value(65520, half, "w"); },
              ThrowsMessage<Error>(HasSubstr("overflows")));
}

TEST(RestoreBuffers, OverlappingTargetsWithDifferentValuesChangeNothing) {
  const TemporaryDirectory directory;
  std::array<float, 4> saved{1, 2, 3, 4};
  std::array<float, 3> target{};
  const auto make_state = [](float* first, float* second) {
    TrainState state;
    state.add("first", Buffer(first, {2})).add("second", Buffer(second, {2}));
    return state;
  };
  const TrainState state = make_state(target.data(), &target[1]);
  save(make_state(saved.data(), &saved[2]), directory.path);
  EXPECT_THAT([&] { restore(state, directory.path); },
              ThrowsMessage<Error>(HasSubstr("share memory")));
  EXPECT_THAT(target, ElementsAre(0, 0, 0));

  save(make_state(saved.data(), &saved[1]), directory.path);
  restore(state, directory.path);
  EXPECT_THAT(target, ElementsAre(1, 2, 3));
}

}  // namespace
}  // namespace ckpt::test
