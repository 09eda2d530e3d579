#include <thread>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "support.h"

namespace ckpt::test {
namespace {

using SharedStore = c10::intrusive_ptr<c10d::Store>;

/// Runs `body` on one thread per rank, and returns each rank's error message.
std::vector<std::string> run_on_ranks(int size,
                                      const std::function<void(const SharedStore&, int)>& body) {
  const SharedStore store = c10::make_intrusive<c10d::HashStore>();
  std::vector<std::string> error_messages(size);
  std::vector<std::jthread> threads(size);
  for (int rank = 0; rank < size; ++rank) {
    threads[rank] = std::jthread(
        [&, rank] { error_messages[rank] = get_error_message([&] { body(store, rank); }); });
  }
  threads.clear();
  return error_messages;
}

const auto kAllSucceed = ::testing::Each("no error");

TEST_F(LibTorch, ShardsAndOptimizerStateRestoreAtOtherRankCount) {
  const at::Tensor global_tensor = torch::arange(30.).view({5, 6});
  EXPECT_THAT(run_on_ranks(2,
                           [&](const SharedStore& store, int rank) {
                             at::Tensor rows = global_tensor.tensor_split(2)[rank].clone();
                             rows.mutable_grad() = rows * 2;
                             optim::SGD optimizer(std::vector{rows},
                                                  optim::SGDOptions(0).momentum(0.9));
                             optimizer.step();
                             save(TrainState()
                                      .add("optim", optimizer)
                                      .add("weight", Shard{rows, {5, 6}, {3 * rank, 0}}),
                                  path, {.group = group_of(store, rank, 2)});
                           }),
              kAllSucceed);
  EXPECT_TRUE(load(path)["optim/state/weight/momentum_buffer"].tensor().equal(global_tensor * 2));

  EXPECT_THAT(run_on_ranks(3,
                           [&](const SharedStore& store, int rank) {
                             nn::Module layer;
                             const at::Tensor columns =
                                 layer.register_parameter("weight", torch::zeros({5, 2}));
                             optim::SGD optimizer(layer.parameters(), 1.0);
                             TrainState state;
                             state.add("layer", sharded(layer, {{columns, {5, 6}, {0, 2 * rank}}}))
                                 .add("optim", optimizer);
                             restore(state, path,
                                     {.group = group_of(store, rank, 3),
                                      .rename = {{"weight", "layer/weight"}}});
                             const at::Tensor expected_shard = global_tensor.narrow(1, 2 * rank, 2);
                             EXPECT_TRUE(columns.equal(expected_shard));
                             EXPECT_TRUE(dynamic_cast<optim::SGDParamState&>(
                                             *optimizer.state().at(columns.unsafeGetTensorImpl()))
                                             .momentum_buffer()
                                             .equal(expected_shard * 2));
                           }),
              kAllSucceed);
}

TEST_F(LibTorch, MismatchOnOneRankLeavesAllRanksUnchanged) {
  double loss = 0.5;
  save(TrainState().add("w", torch::ones(2)).add("loss", loss), path);
  const auto error_messages = run_on_ranks(2, [&](const SharedStore& store, int rank) {
    const at::Tensor target = torch::zeros(2);
    double matching_loss = 0;
    int mismatched_loss = 0;
    TrainState state;
    state.add("w", target)
        .add("loss", rank == 0 ? make_entry(matching_loss) : make_entry(mismatched_loss));
    try {
      restore(state, path, {.group = group_of(store, rank, 2)});
    } catch (const Error&) {
      EXPECT_TRUE(target.equal(torch::zeros(2)));
      EXPECT_EQ(matching_loss, 0);
      throw;
    }
  });
  EXPECT_THAT(error_messages, ::testing::Each(HasSubstr("\"loss\" was saved as 0.5")));
}

struct CountingGloo : c10d::ProcessGroupGloo {
  using ProcessGroupGloo::ProcessGroupGloo;

  c10::intrusive_ptr<c10d::Work> send(std::vector<at::Tensor>& tensors, int to, int tag) override {
    sent += tensors[0].numel();
    return ProcessGroupGloo::send(tensors, to, tag);
  }

  int64_t sent = 0;
};

TEST_F(LibTorch, SharedReadsUseProcessGroup) {
  const at::Tensor saved = torch::randn(4 << 20);
  save(saved, path);
  EXPECT_THAT(
      run_on_ranks(
          2,
          [&](const SharedStore& store, int rank) {
            const auto options = CountingGloo::Options::create();
            options->devices = {CountingGloo::createDeviceForInterface("lo")};
            const auto gloo = c10::make_intrusive<CountingGloo>(store, rank, 2, options);
            const auto process_group = c10::make_intrusive<c10d::ProcessGroup>(store, rank, 2);
            process_group->setBackend(c10::kCPU, c10d::ProcessGroup::BackendType::GLOO, gloo);

            for (const Group& group : {group_of(process_group), group_of(store, gloo)}) {
              const at::Tensor target = torch::zeros_like(saved);
              gloo->sent = 0;
              restore(target, path, {.group = group, .share_reads = true});
              EXPECT_TRUE(target.equal(saved));
              EXPECT_GE(gloo->sent, saved.nbytes() / 4);
            }
          }),
      kAllSucceed);
}

TEST_F(LibTorch, SaveTimeoutReportsMissingRank) {
  Group group = group_of(c10::make_intrusive<c10d::HashStore>(), 0, 2);
  group.timeout = Seconds(0.2);
  EXPECT_THAT(get_error_message([&] { save(torch::ones(1), path, {.group = group}); }),
              HasSubstr("rank 1"));
  EXPECT_FALSE(std::filesystem::exists(path));
}

}  // namespace
}  // namespace ckpt::test
