// The behavior that every Storage must have.

#include "base/parallel.h"
#include "planning/index/manifest.h"
#include "storage/file_bytes.h"
#include "storage/object/object_lease.h"
#include "storage/posix/sequential_file.h"
#include "storage/s3/s3_store.h"
#include "support/helpers.h"
#include "support/real_s3.h"
#include "support/simulated_storage.h"

namespace ckpt::test {
namespace {

using ::testing::ElementsAre;
using ::testing::UnorderedElementsAre;

class StorageConformance : public ::testing::TestWithParam<std::string> {
 protected:
  std::string read_text(const Path& file_path) {
    const std::unique_ptr<ReadableFile> file = storage.open(file_path);
    return file ? read_bytes(*file, 0, file->size() + 1) : "missing";
  }

  // Stages an index file that names one part file, whose content is `text`.
  std::unique_ptr<WriteTransaction> stage_checkpoint(const std::string& text) {
    auto transaction =
        storage.begin_transaction(path, {true, [this] { return ReplacedFiles{list_files()}; }});
    const std::string name = make_part_name(transaction->id(), 0);
    write_and_close(*transaction->create_file(name), text);
    write_and_close(*transaction->create_index_file(index_name), name);
    return transaction;
  }

  std::vector<std::string> list_files() {
    if (!storage.open(path / index_name)) return {};
    return {index_name, read_text(path / index_name)};
  }

  std::string read_checkpoint(const Path& directory) {
    return read_text(directory / read_text(directory / index_name));
  }

  void write_file(const Path& file_path, const std::string& text) {
    const auto transaction = storage.begin_transaction(file_path, {.is_directory = false});
    write_and_close(*transaction->create_index_file(), text);
    transaction->commit();
  }

  ObjectStorage& get_object_storage() {
    return is_s3 ? dynamic_cast<ObjectStorage&>(s3::get_storage()) : simulated.object_storage;
  }

  [[nodiscard]] Path make_root() const {
    if (is_s3) return make_s3_directory(temporary);
    return is_real ? temporary.path : simulated.is_object_store ? "memory://bucket/run" : "/run";
  }

  bool is_s3 = GetParam() == "S3";
  bool is_real = is_s3 || GetParam() == "Posix";
  TemporaryDirectory temporary;
  SimulatedStorage simulated{GetParam()};
  Storage& storage = is_real ? get_default_storage() : simulated.get();
  Path root = make_root();
  Path path = root / "checkpoint";
  std::string index_name{kManifestName};
};

INSTANTIATE_TEST_SUITE_P(, StorageConformance,
                         ::testing::ValuesIn(add_s3_backend(std::array{
                             "Posix", "LocalDisk", "PlainRenames", "NoDirectoryRenames",
                             "ObjectStore"})),
                         [](const auto& info) { return info.param; });

TEST_P(StorageConformance, TypesAndListingsReflectCommittedFiles) {
  write_file(root / "a/b", "text");
  write_file(root / "a/empty", "");
  EXPECT_EQ(storage.get_file_type(root / "a"), FileType::kDirectory);
  EXPECT_EQ(storage.get_file_type(root / "a/b"), FileType::kFile);
  EXPECT_EQ(storage.get_file_type(root / "a/c"), FileType::kMissing);
  EXPECT_THAT(storage.list_directory(root), ElementsAre("a"));
  EXPECT_THAT(storage.list_directory(root / "a"), UnorderedElementsAre("b", "empty"));
  EXPECT_EQ(storage.open(root / "a"), nullptr);
  EXPECT_EQ(read_text(root / "a/empty"), "");
  EXPECT_EQ(read_bytes(*storage.open(root / "a/b"), 2, 100), "xt");
  EXPECT_GT(storage.get_limits(root).request_bytes, 0);
  storage.remove_file(root / "a/b");
  EXPECT_EQ(storage.open(root / "a/b"), nullptr);
}

TEST_P(StorageConformance, ConcurrentWritesOfAnySizeRoundTrip) {
  for (const int64_t write_bytes : {1'000, 64 << 10, is_s3 ? 2'000'001 : 150'001}) {
    std::string text(write_bytes * 9, '\0');
    for (size_t i = 0; i < text.size(); ++i) text[i] = static_cast<char>(i % 251);
    const auto transaction = storage.begin_transaction(path, {.is_directory = false});
    const std::unique_ptr<WritableFile> file = transaction->create_index_file();
    parallel_for(9, 4, {}, [&](size_t task, size_t /*worker*/) {
      const int64_t offset = static_cast<int64_t>(task) * write_bytes;
      file->write(offset, std::as_bytes(std::span(text)).subspan(offset, write_bytes),
                  Access::kCached);
    });
    file->sync_and_close();
    EXPECT_TRUE(read_text(path) != text);
    transaction->commit();
    EXPECT_TRUE(read_text(path) == text);
  }
}

TEST_P(StorageConformance, CommitReplacesOnlyListedFilesAndReturnsThem) {
  stage_checkpoint("old")->commit();
  write_file(path / "notes", "user");
  const std::string old_part = list_files()[1];
  const auto transaction = stage_checkpoint("new");
  EXPECT_EQ(read_checkpoint(path), "old");
  EXPECT_TRUE(transaction->is_name_in_use("notes"));
  EXPECT_THAT(transaction->commit(), UnorderedElementsAre(path / index_name, path / old_part));
  EXPECT_EQ(read_checkpoint(path), "new");
  EXPECT_THAT(storage.list_directory(path),
              UnorderedElementsAre(index_name, list_files()[1], "notes"));
}

TEST_P(StorageConformance, AbortLeavesNoFiles) {
  stage_checkpoint(std::string(is_s3 ? 9'000'000 : 200'000, 'x'))->abort();
  EXPECT_EQ(storage.get_file_type(path), FileType::kMissing);
  stage_checkpoint("old")->commit();
  stage_checkpoint("new");
  EXPECT_THAT(storage.list_directory(path), ::testing::UnorderedElementsAreArray(list_files()));
  EXPECT_EQ(read_checkpoint(path), "old");
  EXPECT_TRUE(get_object_storage().store().list_uploads(get_object_key(root) + "/").empty());
}

TEST_P(StorageConformance, JoinedRankAddsFiles) {
  const auto transaction = stage_checkpoint("rank 0");
  const auto joined = storage.join_transaction(path, transaction->get_token());
  ASSERT_EQ(joined->id(), transaction->id());
  const std::string name = make_part_name(joined->id(), 1);
  write_and_close(*joined->create_file(name), "rank 1");
  joined->abort();
  EXPECT_TRUE(transaction->add_remote_file(name, 6));
  const std::string token = transaction->get_token();
  transaction->commit();
  EXPECT_EQ(read_text(path / name), "rank 1");
  EXPECT_EQ(catch_error([&] { storage.join_transaction(path, token); })->code(), ErrorCode::kIo);
}

TEST_P(StorageConformance, ReusedFileOutlivesSource) {
  write_file(root / "source", "shared");
  const auto transaction = stage_checkpoint("new");
  const std::string name = make_part_name(transaction->id(), 1);
  const bool can_reuse = transaction->can_reuse_file(root / "source");
  ASSERT_EQ(transaction->reuse_file(root / "source", name), can_reuse);
  transaction->commit();
  storage.remove_file(root / "source");
  EXPECT_EQ(read_text(path / name), can_reuse ? "shared" : "missing");
}

TEST_P(StorageConformance, ActiveWriterExcludesOthersWithoutLocks) {
  simulated.file_system.has_locks = false;
  for (const std::string text : {"first", "overwrite"}) {
    const auto transaction = stage_checkpoint(text);
    EXPECT_EQ(catch_error([&] { stage_checkpoint("second"); })->code(), ErrorCode::kBusy);
    EXPECT_TRUE(storage.remove_stale_files(root).deleted.empty());
    transaction->commit();
    EXPECT_EQ(read_checkpoint(path), text);
  }
}

TEST_P(StorageConformance, RevokedWriterCannotCommit) {
  simulated.disable_exclusion();
  Storage& target = is_s3 ? storage : simulated.get();
  for (const bool is_directory : {false, true}) {
    const Path output = (is_s3 ? root : "/bucket") / (is_directory ? "directory" : "file");
    const auto revoked = target.begin_transaction(output, {is_directory});
    write_and_close(*revoked->create_index_file(is_directory ? index_name : ""), "revoked");
    if (is_s3) {  // A real lease does not expire while its writer runs.
      const Path lease_path = get_staging_root(output, is_directory) / revoked->get_token();
      revoke_object_lease(get_object_storage(), {lease_path}, output);
    }
    target.begin_transaction(output, {is_directory})->abort();
    EXPECT_EQ(catch_error([&] { revoked->commit(); })->code(), ErrorCode::kBusy);
    revoked->abort();
    EXPECT_EQ(target.get_file_type(output), FileType::kMissing);
  }
}

TEST_P(StorageConformance, RemovalKeepsUserFiles) {
  stage_checkpoint("old")->commit();
  EXPECT_EQ(storage.remove_checkpoint(path, list_files()), Path());
  EXPECT_EQ(storage.get_file_type(path), FileType::kMissing);
  stage_checkpoint("old")->commit();
  write_file(path / "notes", "user");
  const Path kept = storage.remove_checkpoint(path, list_files());
  EXPECT_THAT(storage.list_directory(kept), ElementsAre("notes"));
}

TEST_P(StorageConformance, MoveIncludesUserFiles) {
  stage_checkpoint("old")->commit();
  write_file(path / "notes", "user");
  storage.move_checkpoint(path, root / "moved", index_name);
  EXPECT_THAT(storage.list_directory(root), ElementsAre("moved"));
  EXPECT_EQ(read_checkpoint(root / "moved"), "old");
  EXPECT_EQ(read_text(root / "moved/notes"), "user");
}

TEST(SequentialFile, EarlyWriteIsBufferedUntilPrecedingBytesArrive) {
  CrashFileSystem file_system;
  const auto file = make_sequential_file(file_system.create_file("/a", {}));
  const std::string text = "abcd";
  file->write(2, std::as_bytes(std::span(text)).last(2), Access::kCached);
  EXPECT_EQ(file_system.open("/a")->size(), 0);
  file->write(0, std::as_bytes(std::span(text)).first(2), Access::kCached);
  file->sync_and_close();
  EXPECT_EQ(read_bytes(*file_system.open("/a"), 0, 10), text);
}

}  // namespace
}  // namespace ckpt::test
