#include "planning/restore/match.h"

#include "planning/restore/account.h"
#include "restore_fixture.h"

namespace ckpt::test {
namespace {

using testing::ElementsAre;
using testing::FieldsAre;
using testing::IsEmpty;

RestorePlan match_models(const std::vector<std::string>& saved_names,
                         const std::vector<std::string>& target_names,
                         const MatchOptions& options = {}) {
  MetadataSource source(make_model_state(saved_names));
  return plan_restore(source, make_model_state(target_names), options, 0, 1);
}

// Returns a model state whose parameters "a" and "b" are one tensor.
State make_tied_model_state() {
  State state = make_model_state({"a"});
  state.tree.find("model")->children[0].add(Node::string("b"), Node::tensor(0));
  return state;
}

TEST(MatchNames, TensorsAreMatchedByNameNotOrder) {
  const RestorePlan plan = match_models({"a", "b"}, {"b", "a"});
  EXPECT_THAT(plan.copies, ElementsAre(FieldsAre(1, 0, "model/b"), FieldsAre(0, 1, "model/a")));
  EXPECT_THAT(plan.report,
              FieldsAre(ElementsAre("model/b", "model/a"), IsEmpty(), IsEmpty(), IsEmpty()));
}

TEST(MatchNames, MissingAndUnexpectedNamesAreReported) {
  const RestorePlan plan = match_models({"a", "old"}, {"a", "new"});
  EXPECT_THAT(plan.report.missing, ElementsAre("model/new"));
  EXPECT_THAT(plan.report.unexpected, ElementsAre("model/old"));
}

TEST(MatchNames, ModuleWithoutAnyMatchThrows) {
  EXPECT_THAT([] { match_models({"old"}, {"new"}); },
              ThrowsError(ErrorCode::kMismatch, "no name in \"model\" matches"));
}

TEST(MatchNames, WrapperLevelsOfRawStateDictAreIgnored) {
  State saved;
  saved.tree = make_dict({{"model", make_dict({{"module._orig_mod.a", add_tensor(saved)}})}});
  MetadataSource source(saved);
  EXPECT_THAT(plan_restore(source, make_model_state({"a"}), {}, 0, 1).copies,
              ElementsAre(FieldsAre(0, 0, "model/a")));
}

TEST(MatchNames, SelectUsesSubtreeAsRoot) {
  MetadataSource source(make_model_state({"a"}));
  State target;
  target.tree = make_dict({{"a", add_tensor(target)}});
  EXPECT_THAT(plan_restore(source, target, {.select = "model"}, 0, 1).report.restored,
              ElementsAre("a"));
  EXPECT_THAT([&] { plan_restore(source, target, {.select = "ema"}, 0, 1); },
              ThrowsError(ErrorCode::kMismatch, "cannot select \"ema\""));
}

TEST(MatchTensors, ShapeMismatchListsAllNamesInCppSyntax) {
  MetadataSource source(make_model_state({"a", "b", "c"}));
  State target = make_model_state({"a", "b", "c"});
  target.tensors[1].info.shape = target.tensors[2].info.shape = {3};
  EXPECT_THAT([&] { plan_restore(source, target, {}, 0, 1); },
              ThrowsError(ErrorCode::kMismatch, R"(.exclude = {"model/b", "model/c"})"));
}

TEST(MatchTensors, DtypeMismatchRequiresCast) {
  MetadataSource source(make_model_state({"a"}));
  State target = make_model_state({"a"});
  target.tensors[0].info.dtype = {"bfloat16", 2};
  EXPECT_THAT([&] { plan_restore(source, target, {}, 0, 1); },
              ThrowsError(ErrorCode::kMismatch, ".cast = true"));
  const RestorePlan plan = plan_restore(source, target, {.cast = true}, 0, 1);
  EXPECT_THAT(plan.casts, ElementsAre(FieldsAre(0, 0, "model/a")));
  EXPECT_THAT(plan.copies, IsEmpty());
}

TEST(MatchRename, LongestPrefixAtLevelBoundaryWins) {
  const RestorePlan plan =
      match_models({"h.1.w", "h.10.w"}, {"layers.10.w", "first.w"},
                   {.rename = {{"model/h", "model/layers"}, {"model/h.1", "model/first"}}});
  EXPECT_THAT(plan.copies,
              ElementsAre(FieldsAre(1, 0, "model/layers.10.w"), FieldsAre(0, 1, "model/first.w")));
}

TEST(MatchRename, TwoNamesForOneTargetThrow) {
  EXPECT_THAT([] { match_models({"a", "b"}, {"a"}, {.rename = {{"model/b", "model/a"}}}); },
              ThrowsError(ErrorCode::kMismatch, R"(both "model/a" and "model/b")"));
}

TEST(MatchRename, UnusedRuleThrows) {
  EXPECT_THAT([] { match_models({"a"}, {"a"}, {.rename = {{"typo", "model"}}}); },
              ThrowsError(ErrorCode::kInvalid, "\"typo\" in rename"));
}

TEST(MatchExclude, GlobSkipsSavedAndTargetNames) {
  const RestorePlan plan = match_models({"a", "head.w", "old"}, {"a", "head.w", "new"},
                                        {.exclude = {"*/head", "model/old", "model/new"}});
  EXPECT_THAT(plan.copies, ElementsAre(FieldsAre(0, 0, "model/a")));
  EXPECT_THAT(plan.report, FieldsAre(ElementsAre("model/a"), IsEmpty(), IsEmpty(),
                                     ElementsAre("model/head.w", "model/old", "model/new")));
}

TEST(MatchExclude, UnusedGlobThrows) {
  EXPECT_THAT([] { match_models({"head2"}, {"head2"}, {.exclude = {"model/head"}}); },
              ThrowsError(ErrorCode::kInvalid, "matches no name"));
}

TEST(MatchTies, OneSavedNameRestoresAllTiedNames) {
  MetadataSource source(make_model_state({"b"}));
  const RestorePlan plan = plan_restore(source, make_tied_model_state(), {}, 0, 1);
  EXPECT_THAT(plan.copies, ElementsAre(FieldsAre(0, 0, "model/b")));
  EXPECT_THAT(plan.report.restored, ElementsAre("model/a", "model/b"));
}

TEST(MatchTies, UntiedSavedTensorsMustBeEqual) {
  MetadataSource source(make_model_state({"a", "b"}));
  EXPECT_THAT(plan_restore(source, make_tied_model_state(), {}, 0, 1).must_be_equal,
              ElementsAre(FieldsAre(FieldsAre(0, 0, "model/a"), FieldsAre(1, 0, "model/b"))));
}

TEST(MatchTies, TiedSavedTensorFillsEachUntiedTarget) {
  MetadataSource source(make_tied_model_state());
  EXPECT_THAT(plan_restore(source, make_model_state({"a", "b"}), {}, 0, 1).copies,
              ElementsAre(FieldsAre(0, 0, "model/a"), FieldsAre(0, 1, "model/b")));
}

// Two ranks saved different values of "model/a" and of the tensor "x".
class MatchPerRank : public testing::Test {
 protected:
  static State make_state(bool is_per_rank) {
    State state;
    const auto add_value = [&](Role role) {
      return is_per_rank ? Node{Kind::kByRank,
                                0,
                                {},
                                {add_tensor(state, {2}, role), add_tensor(state, {2}, role)}}
                         : add_tensor(state, {2}, role);
    };
    state.tree = make_dict(
        {{"model", Node::object(tag::kModule, make_dict({{"a", add_value(Role::kBuffer)}}))},
         {"x", add_value(Role::kPlain)}});
    return state;
  }

  RestorePlan match_rank(int rank, int rank_count, const MatchOptions& options = {}) {
    MetadataSource source(make_state(/*is_per_rank=*/true), 2);
    return plan_restore(source, make_state(/*is_per_rank=*/false), options, rank, rank_count);
  }
};

TEST_F(MatchPerRank, SameRankCountSelectsLocalValue) {
  EXPECT_THAT(match_rank(1, 2).copies,
              ElementsAre(FieldsAre(1, 0, "model/a"), FieldsAre(3, 1, "x")));
}

TEST_F(MatchPerRank, OtherRankCountWithoutPolicyThrows) {
  EXPECT_THAT(
      [&] { match_rank(1, 3); },
      ThrowsError(ErrorCode::kMismatch, "\"x\" was saved with one value for each of 2 ranks"));
}

TEST_F(MatchPerRank, Rank0PolicySelectsFirstValue) {
  EXPECT_THAT(match_rank(1, 3, {.per_rank = {{"x", PerRankPolicy::kRank0}}}).copies,
              ElementsAre(FieldsAre(0, 0, "model/a"), FieldsAre(2, 1, "x")));
}

TEST_F(MatchPerRank, SkipPolicyForAllNamesStillRestoresBuffers) {
  const RestorePlan plan = match_rank(2, 3, {.per_rank = {{"*", PerRankPolicy::kSkip}}});
  EXPECT_THAT(plan.copies, ElementsAre(FieldsAre(0, 0, "model/a")));
  EXPECT_THAT(plan.report.skipped, ElementsAre("x"));
}

TEST(CheckSavedLeaves, LeafInNoListThrows) {
  const State target = make_model_state({"a", "b"});
  MetadataSource source(target);
  const MatchOptions options;
  const auto check_plan = [&](RestorePlan plan) {
    plan.used.emplace_back("model/a");
    Extractor extractor(source, target, options, 0, 1, plan);
    check_saved_leaves(source.tree(), plan, extractor);
  };
  EXPECT_THAT(
      [&] { check_plan({}); },
      ThrowsError(ErrorCode::kMismatch, "\"model/b\" would be neither restored nor reported"));
  for (const char* name : {"model/b", "model"}) {
    std::vector<RestorePlan> plans(4);
    plans[0].used = plans[1].consumed = plans[2].report.skipped =
        plans[3].report.unexpected = {name};
    for (const RestorePlan& plan : plans) EXPECT_NO_THROW(check_plan(plan)) << name;
  }
}

}  // namespace
}  // namespace ckpt::test
