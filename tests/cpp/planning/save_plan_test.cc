#include "planning/save/save_plan.h"

#include "planning/save/part_plan.h"
#include "simulated_job.h"
#include "support/generators.h"
#include "support/helpers.h"

namespace ckpt::test {
namespace {

TEST(SavePlan, ReplicasAreWrittenOnceAndBalanced) {
  EXPECT_TRUE(rc::check([] {
    State state;
    state.tree = Node::list();
    int64_t total = 0;
    for (int64_t count = any_number(1, 30); count > 0; --count) {
      Dims shape = any_shape(2, 9);
      shape.insert(shape.begin() + any_number(0, std::ssize(shape)), any_number(200'000, 900'000));
      const Tensor tensor =
          Tensor::from_view({"int32", 4}, View::make_dense(nullptr, Box::from_shape(shape), 4));
      total += tensor.info.bytes();
      state.tree.children.push_back(state.add(tensor));
    }
    const int64_t rank_count = any_number(1, 9);
    const RankSummary summary = summarize_rank(state, FlatTree(state.tree), std::nullopt, true);
    const SavePlan plan =
        plan_save(std::vector(rank_count, summary), std::vector(rank_count, 0), {});

    int64_t written = 0;
    for (const WriteAssignment& assignment : plan.assignments) {
      int64_t assigned_bytes = 0;
      for (const Regions::Item& item : assignment.replicas.items)
        assigned_bytes += assignment.replicas.view(item, state).bytes();
      RC_ASSERT(assigned_bytes <= total / rank_count * 9 / 8 + 1);
      written += assigned_bytes;
    }
    RC_ASSERT(written == total);
    for (TensorId id = 0; id < std::ssize(state.tensors); ++id) {
      const Box full_box = Box::from_shape(plan.manifest.tensors[id].shape);
      std::vector<Box> boxes;
      for (const Placement& p : find_intersecting(plan.manifest.layout(id), full_box))
        boxes.push_back(p.box);
      RC_ASSERT(is_exact_cover(boxes, full_box));
    }
  }));
}

TEST(SavePlan, IndexSizeIsNotRankCountTimesTensorCount) {
  constexpr int kRanks = 4096;
  const bench::SimulatedJob job(kRanks, 1000);
  std::vector<ShardListing> listings;
  listings.reserve(kRanks);
  for (int rank = 0; rank < kRanks; ++rank) listings.push_back(job.make_listing(rank));
  const std::vector<int> representative_ranks(kRanks);
  std::vector<ShardAssignment> assignments;
  const ShardPlan shards = plan_shards({}, listings, representative_ranks, assignments);
  std::vector<RankSummary> summaries(kRanks, job.make_summary(/*include_tree=*/false));
  summaries[0] = job.make_summary(/*include_tree=*/true);
  SavePlan plan = plan_save(summaries, representative_ranks, shards);
  record_write_results(plan.manifest, 1, std::vector(kRanks, WriteResult{1 << 20}));
  const std::string manifest = encode_manifest(plan.manifest);
  EXPECT_LT(manifest.size(), 1'000'000);

  const State state = job.make_state(77);
  const PartPlan part =
      plan_part(state, FlatTree(state.tree), assignments[77].writes, plan.assignments[77]);
  EXPECT_LT(encode_page(part.pages[0], {make_part_name(1, 77)}).size(), 150'000);
  const Manifest opened = decode_manifest(manifest);
  for (TensorId id = 0; id < 1000; ++id) {
    const Box& shard = state.tensors[id].views[0].box;
    ASSERT_EQ(find_intersecting(opened.layout(id), shard), (std::vector<Placement>{{shard, 77}}));
  }
}

}  // namespace
}  // namespace ckpt::test
