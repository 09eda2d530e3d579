#include "ckpt/ckpt.h"
#include "support/helpers.h"

namespace ckpt::test {
namespace {

TEST(NameFilter, SaveAndRestoreApplyGlobsAndRegexRenames) {
  const TemporaryDirectory directory;
  int first = 1;
  int second = 2;
  int third = 3;
  const TrainState state = TrainState().add("x1", first).add("x2", second).add("y", third);
  save(state, directory.path / "blocking", {.include = {"x*"}});
  save_async(state, directory.path / "background", {.exclude = {"y"}}).result();
  for (const char* name : {"blocking", "background"}) {
    int renamed = 0;
    const RestoreReport report =
        restore(TrainState().add("2z", renamed), directory.path / name,
                {.include = {"x2"}, .rename_regex = {{R"(^x(\d))", R"(\1z)"}}});
    EXPECT_EQ(renamed, second);
    EXPECT_THAT(report.skipped, ::testing::ElementsAre("x1"));
  }
}

}  // namespace
}  // namespace ckpt::test
