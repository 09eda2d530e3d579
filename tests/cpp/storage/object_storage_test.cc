#include <atomic>

#include "ckpt/formats/open.h"
#include "planning/index/manifest.h"
#include "storage/object/object_lease.h"
#include "support/helpers.h"
#include "support/memory_object_store.h"

namespace ckpt::test {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

class ObjectStorageCleanup : public ::testing::Test {
 protected:
  void save_version(int number) {
    IndexTensor tensor({4}, number);
    save_on_one_rank(make_single_tensor_state(tensor.tensor()), path, storage);
  }

  std::vector<std::string> list_upload_keys() {
    std::vector<std::string> keys;
    for (const MultipartUpload& upload : store.list_uploads("")) keys.push_back(upload.key);
    return keys;
  }

  MemoryObjectStore store;
  ObjectStorage storage{store};
  Path path = "/bucket/run/last";
  std::string part_key = "bucket/run/last/" + make_part_name(7, 0);
};

TEST_F(ObjectStorageCleanup, UploadWithoutLeaseIsAbortedUnlessItIsAnotherPrograms) {
  store.create_upload("bucket/run/last/tokenizer.json");
  store.create_upload(part_key);
  save_version(1);
  EXPECT_THAT(list_upload_keys(), ElementsAre("bucket/run/last/tokenizer.json"));
  store.create_upload(part_key);
  storage.remove_stale_files("/bucket/run");
  EXPECT_THAT(list_upload_keys(), ElementsAre("bucket/run/last/tokenizer.json"));
}

// A copy of a checkpoint uploads part files whose names have another transaction's ID.
TEST_F(ObjectStorageCleanup, UploadOfActiveWriterIsKept) {
  const auto transaction = storage.begin_transaction(path, {});
  store.create_upload(part_key);
  storage.remove_stale_files("/bucket/run");
  EXPECT_THAT(list_upload_keys(), ElementsAre(part_key));
}

TEST_F(ObjectStorageCleanup, UploadOfDeadSingleFileWriterIsAborted) {
  ObjectLease(storage, path, /*inside=*/false, /*wait=*/false).keep_for_cleanup();
  store.create_upload("bucket/run/last");
  store.create_upload("bucket/run/other");
  storage.remove_stale_files("/bucket/run");
  EXPECT_THAT(list_upload_keys(), ElementsAre("bucket/run/other"));
  EXPECT_THAT(storage.list_directory("/bucket/run"), IsEmpty());
}

TEST_F(ObjectStorageCleanup, RemovalThatStallsBeyondItsLeaseKeepsLaterSave) {
  store.object_age = std::chrono::hours(1);
  for (int stall_index = 1; stall_index < 7; ++stall_index) {
    save_version(1);
    std::vector<std::string> names = storage.list_directory(path);
    std::erase_if(names, [](const std::string& name) { return name.starts_with(kHiddenPrefix); });
    std::atomic<int> change_count = 0;
    store.before_change = [&] {
      if (change_count++ == stall_index) save_version(2);
    };
    catch_error([&] { storage.remove_checkpoint(path, names); });
    store.before_change = [] {};
    EXPECT_EQ(read_test_tensor(*open(path, storage))[0], 2) << stall_index;
  }
}

}  // namespace
}  // namespace ckpt::test
