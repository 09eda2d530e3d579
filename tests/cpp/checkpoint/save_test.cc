#include "ckpt/checkpoint/save.h"

#include "ckpt/formats/open.h"
#include "planning/index/manifest.h"
#include "simulated_job.h"
#include "support/faulty_file_system.h"
#include "support/helpers.h"

namespace ckpt::test {
namespace {

using ::testing::ElementsAre;
using ::testing::SizeIs;

class Save : public ::testing::Test {
 protected:
  // Saves, and returns the calls that determine what survives a power loss, in order.
  std::vector<std::string> record_durability_calls() {
    std::vector<std::string> calls;
    file_system.before = [&](std::string_view call, const Path& call_path) {
      const std::string name = call_path.filename();
      const std::string label = is_part_name(name)                          ? "part"
                                : name == kManifestName                     ? "manifest"
                                : call_path == path                         ? "path"
                                : call_path == directory.path               ? "parent"
                                : call_path == directory.path.parent_path() ? "grandparent"
                                : name == "new"                             ? "staging"
                                                                            : "";
      const bool affects_durability =
          call.starts_with("sync") || call == "rename" || (call == "remove" && label == "part");
      if (affects_durability) calls.push_back(std::string(call) + " " + label);
    };
    save_on_one_rank(make_single_tensor_state(new_tensor.tensor()), path, file_system);
    return calls;
  }

  TemporaryDirectory directory;
  Path path = resolve_path(directory.path / "c");
  FaultyFileSystem file_system;
  IndexTensor old_tensor{{1000}};
  IndexTensor new_tensor{{1000}, 5000};
};

TEST_F(Save, SyncsPrecedePublicationAndRemoval) {
  EXPECT_THAT(record_durability_calls(),
              ElementsAre("sync_directory grandparent", "sync part", "sync manifest",
                          "sync_directory staging", "rename path", "sync_directory parent"));
  EXPECT_THAT(record_durability_calls(),
              ElementsAre("sync part", "sync manifest", "rename part", "sync_directory path",
                          "rename manifest", "sync_directory path", "sync_directory parent",
                          "remove part"));
}

TEST_F(Save, FailureAtAnyCallLeavesOldOrNewCheckpoint) {
  for (const bool overwrite : {false, true}) {
    for (const bool dies : {false, true}) {
      for (int failing = 0, calls = 1; failing < calls; ++failing) {
        SCOPED_TRACE(::testing::Message() << overwrite << dies << " call " << failing);
        std::filesystem::remove_all(path);
        if (overwrite) save_on_one_rank(make_single_tensor_state(old_tensor.tensor()), path);
        calls = 0;
        file_system.before = [&](std::string_view, const Path&) {
          if (calls++ == failing || (dies && calls > failing)) throw Error(ErrorCode::kIo, "fault");
        };
        const auto error = catch_error([&] {
          save_on_one_rank(make_single_tensor_state(new_tensor.tensor()), path, file_system);
        });
        calls += calls > failing ? 1 : 0;

        if (overwrite || !error || std::filesystem::exists(path)) {
          const std::vector<int32_t> found = read_test_tensor(*open(path));
          EXPECT_TRUE(found == new_tensor.values ||
                      (error && overwrite && found == old_tensor.values));
        }
        save_on_one_rank(make_single_tensor_state(new_tensor.tensor()), path);
        EXPECT_THAT(file_system.list_directory(directory.path), ElementsAre("c"));
        EXPECT_THAT(file_system.list_directory(path), SizeIs(2));
      }
    }
  }
}

TEST_F(Save, FullDiskOnOneRankFailsAllRanksAndLeavesNoFiles) {
  save_on_one_rank(make_single_tensor_state(old_tensor.tensor()), path);
  file_system.before = [](std::string_view call, const Path& call_path) {
    if (call == "write") throw Error(ErrorCode::kIo, "no space for " + call_path.native());
  };
  for (const auto& error : run_ranks(2, [&](const Group& group) {
         IndexTensor local_tensor({1000}, group.rank);
         save(make_single_tensor_state(local_tensor.tensor()), path,
              *create_coordinator(group, "save"), {},
              group.rank == 1 ? file_system : get_default_storage());
       })) {
    EXPECT_THAT(error->what(), HasSubstr("-00001.libckpt"));
  }
  EXPECT_EQ(read_test_tensor(*open(path)), old_tensor.values);
  EXPECT_THAT(file_system.list_directory(path), SizeIs(2));
}

TEST_F(Save, ConcurrentWriterIsRejected) {
  file_system.before = [&](std::string_view call, const Path&) {
    if (call != "sync") return;
    EXPECT_EQ(catch_error([&] {
                save_on_one_rank(make_single_tensor_state(old_tensor.tensor()), path);
              })->code(),
              ErrorCode::kBusy);
  };
  for (int pass = 0; pass < 2; ++pass) {
    save_on_one_rank(make_single_tensor_state(new_tensor.tensor()), path, file_system);
    EXPECT_EQ(read_test_tensor(*open(path)), new_tensor.values);
  }
}

TEST_F(Save, PartInvisibleToRankZeroFailsSave) {
  file_system.before = [](std::string_view call, const Path& call_path) {
    if (call == "sync") std::filesystem::remove(call_path);
  };
  for (const auto& error : run_ranks(2, [&](const Group& group) {
         IndexTensor local_tensor({1000}, group.rank);
         save(make_single_tensor_state(local_tensor.tensor()), path,
              *create_coordinator(group, "save"), {},
              group.rank == 1 ? file_system : get_default_storage());
       })) {
    EXPECT_THAT(error->what(), HasSubstr("file system that all ranks share"));
  }
  EXPECT_FALSE(std::filesystem::exists(path));
}

// Returns the number of bytes that pass through the store in one save of 100 sharded tensors.
size_t measure_store_traffic(int rank_count, const Path& path) {
  const bench::SimulatedJob job(rank_count, 100);
  MemoryStore store;
  const auto save_rank = [&](const Group& group) {
    save(job.make_state(group.rank), path, *create_coordinator(group, "save"));
  };
  EXPECT_THAT(run_ranks(rank_count, save_rank, &store),
              ::testing::Each(::testing::Eq(std::nullopt)));
  return store.bytes_set;
}

TEST_F(Save, RepeatedLayoutReusesPlan) {
  const size_t first = measure_store_traffic(3, path);
  EXPECT_LT(measure_store_traffic(3, path), first / 2);
  EXPECT_TRUE(open(path)->verify({}).empty());
}

TEST_F(Save, StoreTrafficPerRankIsIndependentOfRankCount) {
  const size_t few = measure_store_traffic(8, path) / 7;
  EXPECT_LT(measure_store_traffic(64, path) / 63, few * 11 / 10);
}

}  // namespace
}  // namespace ckpt::test
