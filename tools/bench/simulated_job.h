#pragma once

#include <string>
#include <vector>

#include "planning/save/rank_summary.h"

namespace ckpt::bench {

/// The states of a job whose tensors are all sharded by rows. Every tensor has a distinct shape,
/// which is the worst case for the index, and a rank's shards hold about 100 bytes each.
class SimulatedJob {
 public:
  SimulatedJob(int rank_count, int tensor_count)
      : rank_count_(rank_count), tensor_count_(tensor_count) {}

  [[nodiscard]] State make_state(int rank) const {
    State state;
    state.tree = Node::dict();
    for (int64_t i = 0; i < tensor_count_; ++i) {
      const int64_t row_count = 2 + i % 4;
      const int64_t column_count = 8;
      const int64_t extra_row_count = i / 4;  // Additional rows of the last rank.
      const Box local_box{
          {rank * row_count, 0},
          {row_count + (rank == rank_count_ - 1 ? extra_row_count : 0), column_count}};
      Tensor tensor =
          Tensor::from_view({"float32", 4}, View::make_dense(memory_.data(), local_box, 4));
      tensor.info.shape = {rank_count_ * row_count + extra_row_count, column_count};
      tensor.sharded = true;
      state.tree.add(Node::string("layers." + std::to_string(i) + ".weight"),
                     state.add(std::move(tensor)));
    }
    return state;
  }

  [[nodiscard]] ShardListing make_listing(int rank) const {
    const State state = make_state(rank);
    ShardListing listing = list_shards(state, FlatTree(state.tree));
    if (rank != 0) listing.entries.clear();
    return listing;
  }

  /// Returns the summary of any rank. Only one rank of a save sets `include_tree`.
  [[nodiscard]] RankSummary make_summary(bool include_tree) const {
    return summarize_rank(rank_0_state_, FlatTree(rank_0_state_.tree), std::nullopt, include_tree);
  }

 private:
  int rank_count_;
  int tensor_count_;
  mutable std::vector<float> memory_ = std::vector<float>(8 * (tensor_count_ + 8));
  State rank_0_state_ = make_state(0);
};

}  // namespace ckpt::bench
