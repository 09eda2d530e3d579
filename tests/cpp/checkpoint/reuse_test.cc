#include <fstream>

#include "ckpt/checkpoint/save.h"
#include "ckpt/formats/open.h"
#include "support/faulty_file_system.h"
#include "support/helpers.h"

namespace ckpt::test {
namespace {

constexpr int64_t kRowElementCount = 1 << 17;  // One block of int32.

class BlockReuse : public ::testing::TestWithParam<bool> {
 protected:
  // Saves, reusing the previous step, and returns the size of the files that are not hard links.
  int64_t save_step(int step) {
    save(make_single_tensor_state(data_.tensor()), get_step_directory(step),
         *create_coordinator({}, "save"),
         {.compress = GetParam(), .reuse_from = get_step_directory(step - 1)}, file_system_);
    const auto source = open(get_step_directory(step));
    EXPECT_EQ(read_test_tensor(*source), data_.values);
    EXPECT_TRUE(source->verify({}).empty());
    int64_t unshared_bytes = 0;
    for (const auto& file : std::filesystem::directory_iterator(get_step_directory(step))) {
      if (file.hard_link_count() == 1) unshared_bytes += static_cast<int64_t>(file.file_size());
    }
    return unshared_bytes;
  }

  void change_rows(int row_count) {
    for (int row = 0; row < row_count; ++row) --data_.values[row * kRowElementCount];
  }

  [[nodiscard]] Path get_step_directory(int step) const {
    return directory_.path / std::to_string(step);
  }

  TemporaryDirectory directory_;
  FaultyFileSystem file_system_;
  IndexTensor data_{{20, kRowElementCount}};
};

TEST_P(BlockReuse, WritesOnlyChangedBlocksAndStepsAreIndependent) {
  const int64_t full_bytes = save_step(1);
  const std::vector<int32_t> first = data_.values;
  for (int step = 2; step < 5; ++step) {
    change_rows(1);
    EXPECT_LT(save_step(step), full_bytes / 5);
  }
  EXPECT_EQ(read_test_tensor(*open(get_step_directory(1))), first);
  for (int step = 1; step < 4; ++step) std::filesystem::remove_all(get_step_directory(step));
  EXPECT_EQ(read_test_tensor(*open(get_step_directory(4))), data_.values);
}

TEST_P(BlockReuse, FewUnchangedBlocksGetSeparateFile) {
  const int64_t full_bytes = save_step(1);
  change_rows(14);
  EXPECT_GT(save_step(2), full_bytes * 9 / 10);
  change_rows(14);
  EXPECT_LT(save_step(3), full_bytes * 8 / 10);
  EXPECT_LT(open(get_step_directory(3))->info().stored_bytes, full_bytes * 11 / 10);
}

TEST_P(BlockReuse, CorruptFileIsNotReused) {
  const int64_t full_bytes = save_step(1);
  for (const auto& file : std::filesystem::directory_iterator(get_step_directory(1))) {
    if (!file.path().filename().native().starts_with("part-")) continue;
    std::fstream(file.path(), std::ios::in | std::ios::out).seekp(full_bytes / 2) << "corrupt";
  }
  ASSERT_FALSE(open(get_step_directory(1))->verify({}).empty());
  EXPECT_GT(save_step(2), full_bytes * 9 / 10);
}

TEST_P(BlockReuse, WithoutHardLinksWritesAllBlocks) {
  file_system_.has_links = false;
  const int64_t full_bytes = save_step(1);
  EXPECT_GT(save_step(2), full_bytes * 9 / 10);
  EXPECT_EQ(open(get_step_directory(2))->info().files, 2);
}

TEST_P(BlockReuse, OverwriteReusesReplacedCheckpoint) {
  save_step(1);
  change_rows(1);
  save(make_single_tensor_state(data_.tensor()), get_step_directory(1),
       *create_coordinator({}, "save"),
       {.compress = GetParam(), .reuse_from = get_step_directory(1)});
  EXPECT_EQ(read_test_tensor(*open(get_step_directory(1))), data_.values);
  EXPECT_EQ(file_system_.list_directory(get_step_directory(1)).size(), 3);
}

INSTANTIATE_TEST_SUITE_P(Compressed, BlockReuse, ::testing::Bool());

}  // namespace
}  // namespace ckpt::test
