#include "planning/restore/match_optimizer.h"

#include "restore_fixture.h"

namespace ckpt::test {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::IsEmpty;

// The checkpoint has the parameters "a" and "b" in separate groups, with learning rates 10 and 20.
class MatchOptimizer : public testing::Test {
 protected:
  MatchOptimizer() { add_optimizer(saved_, {{{0}, 10}, {{1}, 20}}, /*has_state=*/true); }

  void match_target(State target, const std::vector<ParameterGroup>& groups,
                    const MatchOptions& options = {}, std::string_view class_name = "Adam") {
    add_optimizer(target, groups, /*has_state=*/false, class_name);
    MetadataSource source(saved_);
    plan_ = plan_restore(source, target, options, 0, 1);
  }

  // Makes the saved optimizer an index-keyed state dict, as torch.save() stores it.
  void remove_annotations() {
    Node& optimizer = *saved_.tree.find("optim");
    optimizer = make_dict({{"state", *optimizer.children[0].find("state")},
                           {"param_groups", *optimizer.children[0].find("param_groups")}});
  }

  [[nodiscard]] const Node& get_change(std::string_view key) const {
    return *plan_.changes.tree.find("optim")->find(key);
  }

  // Returns the allocation for the "exp_avg" of the target's parameter `index`.
  [[nodiscard]] const TensorAllocation& get_allocation(int64_t index) const {
    return plan_.changes.allocations.at(
        get_change("state").find(Node::integer(index))->find("exp_avg")->number);
  }

  [[nodiscard]] std::vector<Node> get_saved_group_indices() const {
    return get_change(optimizer_change_key::kSavedGroupIndices).children;
  }

  State saved_ = make_model_state({"a", "b"});
  RestorePlan plan_;
};

TEST_F(MatchOptimizer, StateAndOptionsFollowParameterNames) {
  match_target(make_model_state({"a", "b"}), {{{1}}, {{0}}});
  EXPECT_EQ(get_allocation(0).name, "optim/state/b/exp_avg");
  EXPECT_EQ(get_allocation(1).name, "optim/state/a/exp_avg");
  EXPECT_THAT(
      get_change("param_groups").children,
      ElementsAre(make_dict({{"lr", Node::integer(20)}}), make_dict({{"lr", Node::integer(10)}})));
  EXPECT_THAT(get_saved_group_indices(), ElementsAre(Node::integer(1), Node::integer(0)));
  EXPECT_EQ(get_change(optimizer_change_key::kSavedGroupCount), Node::integer(2));
}

TEST_F(MatchOptimizer, StateIsAllocatedOnDeviceOfParameter) {
  match_target(make_model_state({"a", "b"}, Device{3}), {{{0}}, {{1}}});
  EXPECT_EQ(get_allocation(1).device, Device{3});
  EXPECT_EQ(get_allocation(1).parameter, 1);
}

TEST_F(MatchOptimizer, RenamedParameterKeepsItsState) {
  match_target(make_model_state({"c", "a"}), {{{0}}, {{1}}}, {.rename = {{"model/b", "model/c"}}});
  EXPECT_EQ(get_allocation(0).name, "optim/state/b/exp_avg");
  EXPECT_THAT(plan_.report.missing, IsEmpty());
}

TEST_F(MatchOptimizer, ExcludedParameterSkipsItsStateAndGroup) {
  match_target(make_model_state({"a", "b"}), {{{0}}, {{1}}}, {.exclude = {"model/b"}});
  EXPECT_EQ(get_change("state").find(Node::integer(1)), nullptr);
  EXPECT_THAT(plan_.report.skipped,
              ElementsAre("model/b", "optim/state/b", "optim/param_groups/1"));
}

TEST_F(MatchOptimizer, UnmatchedParametersAreReported) {
  match_target(make_model_state({"a", "b", "c"}), {{{0, 2}}});
  EXPECT_THAT(plan_.report.missing, ElementsAre("model/c", "optim/state/c"));
  EXPECT_THAT(plan_.report.unexpected, ElementsAre("optim/state/b"));
}

TEST_F(MatchOptimizer, MergedGroupsWithDifferentOptionsThrow) {
  EXPECT_THAT([&] { match_target(make_model_state({"a", "b"}), {{{0, 1}}}); },
              ThrowsError(ErrorCode::kMismatch, R"("model/a" and "model/b" share a group)"));
}

TEST_F(MatchOptimizer, ExcludedGroupsKeepTargetOptions) {
  match_target(make_model_state({"a", "b"}), {{{0, 1}}}, {.exclude = {"optim/param_groups"}});
  EXPECT_THAT(get_change("param_groups").children, ElementsAre(Node::dict()));
  EXPECT_THAT(get_saved_group_indices(), ElementsAre(Node{}));
  EXPECT_THAT(plan_.report.restored, Contains("optim/state/b/exp_avg"));
}

TEST_F(MatchOptimizer, EmptyGroupIsMatchedByIndex) {
  match_target(make_model_state({"a", "b"}), {{{0}}, {}});
  EXPECT_EQ(get_change("param_groups").children.at(1), make_dict({{"lr", Node::integer(20)}}));
}

TEST_F(MatchOptimizer, OtherClassThrows) {
  EXPECT_THAT([&] { match_target(make_model_state({"a", "b"}), {{{0}}, {{1}}}, {}, "SGD"); },
              ThrowsError(ErrorCode::kMismatch, R"("Adam", but the target is "SGD")"));
}

TEST_F(MatchOptimizer, UnannotatedStateIsMatchedByPosition) {
  remove_annotations();
  match_target(make_model_state({"a", "b"}), {{{0}}, {{1}}});
  EXPECT_EQ(get_allocation(1).name, "optim/state/1/exp_avg");
}

TEST_F(MatchOptimizer, UnannotatedStateWithOtherGroupSizesThrows) {
  remove_annotations();
  EXPECT_THAT([&] { match_target(make_model_state({"a", "b"}), {{{0, 1}}}); },
              ThrowsError(ErrorCode::kMismatch, "ambiguous"));
}

}  // namespace
}  // namespace ckpt::test
