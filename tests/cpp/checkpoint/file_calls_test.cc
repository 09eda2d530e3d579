#include "checkpoint/restore.h"
#include "ckpt/formats/open.h"
#include "latency_file_system.h"
#include "support/helpers.h"

namespace ckpt::test {
namespace {

// Returns the numbers of file calls in a save and in a restore of 16 MiB.
std::pair<int64_t, int64_t> count_file_calls(int64_t tensor_count) {
  const TemporaryDirectory directory;
  std::vector<IndexTensor> parts(tensor_count, IndexTensor({(4 << 20) / tensor_count}));
  State state{Node::dict(), {}, {}};
  for (IndexTensor& part : parts) {
    const Node tensor = state.add(part.tensor());
    state.tree.add(Node::integer(tensor.number), tensor);
  }
  bench::LatencyFileSystem file_system({});
  save_on_one_rank(state, directory.path / "a", file_system);
  const int64_t save_call_count = file_system.take_call_count();
  Restore(*open(directory.path / "a", file_system), state, {}, *create_coordinator({}, "restore"))
      .fill_in_place();
  return {save_call_count, file_system.take_call_count()};
}

TEST(FileCalls, CountIsIndependentOfTensorCount) {
  const auto few = count_file_calls(4);
  const auto many = count_file_calls(16'384);
  EXPECT_LE(many.first, few.first + 1);
  EXPECT_LE(many.second, few.second + 1);
}

}  // namespace
}  // namespace ckpt::test
