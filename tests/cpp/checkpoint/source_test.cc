// The conformance suite of the Source interface.
#include <fstream>

#include "ckpt/checkpoint/save.h"
#include "ckpt/formats/open.h"
#include "planning/index/manifest.h"
#include "support/faulty_file_system.h"
#include "support/generators.h"
#include "support/helpers.h"

namespace ckpt::test {
namespace {

class Sources : public ::testing::Test {
 protected:
  // Assigns the boxes to the ranks as shards, round-robin.
  std::vector<std::optional<Error>> save_shards(IndexTensor& tensor_data,
                                                const std::vector<Box>& boxes, int ranks) {
    return run_ranks(ranks, [&](const Group& group) {
      Tensor tensor = tensor_data.tensor();
      tensor.sharded = true;
      tensor.views.clear();
      for (size_t i = group.rank; i < boxes.size(); i += ranks) {
        tensor.views.push_back(tensor_data.view().slice(boxes[i]));
      }
      save(make_single_tensor_state(tensor), path, *create_coordinator(group, "save"));
    });
  }

  TemporaryDirectory directory{"/dev/shm"};
  Path path = directory.path / "c";
};

TEST_F(Sources, AnyBoxOfAnyShardingEqualsTheDenseArray) {
  EXPECT_TRUE(rc::check([&] {
    IndexTensor tensor_data(any_shape());
    std::vector<Box> boxes = any_tiling(tensor_data.shape);
    for (int64_t extra = any_number(0, 3); extra > 0; --extra)
      boxes.push_back(any_box(tensor_data.shape));
    for (const auto& error : save_shards(tensor_data, boxes, any_number(1, 4))) {
      RC_ASSERT(!error);
    }
    const auto source = open(path);
    const Box box = any_box(tensor_data.shape);
    RC_ASSERT(read_test_tensor(*source, box) == tensor_data.at(box));
    RC_ASSERT(source->verify({}).empty());
  }));
}

TEST_F(Sources, BoxesAcrossBlocksEqualTheDenseArray) {
  IndexTensor tensor_data({13, 301, 257});
  save_shards(tensor_data, {{{0, 0, 0}, {13, 200, 257}}, {{0, 200, 0}, {13, 101, 257}}}, 2);
  const auto source = open(path);
  EXPECT_TRUE(rc::check([&] {
    Box box = any_box(tensor_data.shape);
    // Complete rows take the zero-copy path.
    for (int d = static_cast<int>(any_number(1, 3)); d < 3; ++d)
      box = slice_dimension(box, d, 0, tensor_data.shape[d]);
    RC_ASSERT(read_test_tensor(*source, box) == tensor_data.at(box));
  }));
}

TEST_F(Sources, GapOrConflictingOverlapIsRejectedOnAllRanks) {
  IndexTensor tensor_data({4});
  for (const auto& error : save_shards(tensor_data, {{{0}, {1}}, {{2}, {2}}}, 2)) {
    EXPECT_THAT(error->what(), HasSubstr("\"w\": its shards leave a gap"));
  }
  for (const auto& error : run_ranks(2, [&](const Group& group) {
         IndexTensor local_data({4}, group.rank);
         Tensor tensor = local_data.tensor();
         tensor.sharded = true;
         tensor.views = {local_data.view().slice({{group.rank}, {3}})};
         save(make_single_tensor_state(tensor), path, *create_coordinator(group, "save"));
       })) {
    EXPECT_THAT(error->what(),
                HasSubstr("\"w\": the shards of ranks 0 and 1 overlap, and disagree"));
  }
  EXPECT_TRUE(std::filesystem::is_empty(directory.path));
}

TEST_F(Sources, SliceReadsOnlyItsBlocks) {
  IndexTensor tensor_data({4096, 1024});
  save_on_one_rank(make_single_tensor_state(tensor_data.tensor()), path);
  FaultyFileSystem files;
  const Box rows{{2000, 0}, {2, 1024}};
  EXPECT_EQ(read_test_tensor(*open(path, files), rows), tensor_data.at(rows));
  EXPECT_LT(files.bytes_read, kBlockBytes + 16384);
}

TEST_F(Sources, BoxOutsideTensorIsRejected) {
  IndexTensor tensor_data({4});
  save_on_one_rank(make_single_tensor_state(tensor_data.tensor()), path);
  EXPECT_EQ(catch_error([&] { read_test_tensor(*open(path), Box{{3}, {2}}); })->code(),
            ErrorCode::kInvalid);
}

TEST_F(Sources, EveryFlippedBitIsDetected) {
  IndexTensor tensor_data({6, 5});
  save_shards(tensor_data, {{{0, 0}, {4, 5}}, {{4, 0}, {2, 5}}}, 2);
  for (const auto& entry : std::filesystem::directory_iterator(path)) {
    std::fstream file(entry.path(), std::ios::in | std::ios::out | std::ios::binary);
    for (size_t bit = 0; bit < entry.file_size() * 8; bit += 3) {
      const auto flip = [&] {
        const int byte = file.seekg(bit / 8).get();
        file.seekp(bit / 8).put(static_cast<char>(byte ^ 1 << bit % 8)).flush();
      };
      flip();
      const auto error = catch_error([&] {
        const auto source = open(path);
        ASSERT_FALSE(source->verify({}).empty());
        ASSERT_EQ(read_test_tensor(*source), tensor_data.values);
      });
      if (error) {
        ASSERT_EQ(error->code(), ErrorCode::kDamaged);
        ASSERT_THAT(error->what(), HasSubstr(entry.path().filename()));
      }
      flip();
    }
  }
}

TEST_F(Sources, ReadOfReplacedCheckpointSucceedsOrThrowsChanged) {
  IndexTensor original({40});
  IndexTensor replacement({40}, 100);
  std::vector<Box> boxes(40);
  for (int64_t i = 0; i < 40; ++i) boxes[i] = {{i}, {1}};
  save_shards(original, boxes, 2);
  const auto source_with_few_parts = open(path);
  save_shards(original, boxes, 40);
  const auto source_with_many_parts = open(path);
  save_on_one_rank(make_single_tensor_state(replacement.tensor()), path);
  EXPECT_EQ(read_test_tensor(*source_with_few_parts), original.values);
  EXPECT_EQ(catch_error([&] { read_test_tensor(*source_with_many_parts); })->code(),
            ErrorCode::kChanged);
}

}  // namespace
}  // namespace ckpt::test
