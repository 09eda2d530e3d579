#include "storage/posix/posix_file_system.h"

#include <sys/wait.h>
#include <unistd.h>

#include <cstring>

#include "device/staging_buffer.h"
#include "storage/file_bytes.h"
#include "storage/lease.h"
#include "storage/staging.h"
#include "support/helpers.h"

namespace ckpt::test {
namespace {

class PosixFileSystemTest : public ::testing::TestWithParam<std::string> {
 protected:
  void write_text(const Path& name, const std::string& text) {
    file_system.create_directories((root / name).parent_path());
    write_and_close(*file_system.create_file(root / name, {}), text);
  }

  std::string read_text(const Path& name, Access access = Access::kCached) {
    std::string text(100, '\0');
    text.resize(
        file_system.open(root / name)->read(0, std::as_writable_bytes(std::span(text)), access));
    return text;
  }

  void commit_file(const std::string& name, const std::string& text) {
    const auto transaction = file_system.begin_transaction(root / name, {.is_directory = false});
    write_and_close(*transaction->create_index_file(), text);
    transaction->commit();
  }

  PosixFileSystem file_system;
  TemporaryDirectory directory{GetParam() == "tmpfs" ? "/dev/shm"
                                                     : std::filesystem::temp_directory_path()};
  Path root = directory.path;
};

INSTANTIATE_TEST_SUITE_P(, PosixFileSystemTest, ::testing::Values("disk", "tmpfs"),
                         [](const auto& info) { return info.param; });

TEST_P(PosixFileSystemTest, DirectTransfersRoundTripAndStopAtEndOfFile) {
  const StagingBuffer source;
  const StagingBuffer destination;
  for (int i = 0; i < 8192; ++i) source.data()[i] = static_cast<std::byte>(i % 251);
  const auto file = file_system.create_file(root / "a", {});
  file->write(0, {source.data(), 4096}, Access::kDirect);
  file->write(4096, {source.data() + 4096, 10}, Access::kCached);
  file->sync_and_close();
  EXPECT_EQ(file_system.open(root / "a")->read(0, {destination.data(), 8192}, Access::kDirect),
            4106);
  EXPECT_EQ(std::memcmp(destination.data(), source.data(), 4106), 0);
}

TEST_P(PosixFileSystemTest, RejectedDirectTransferFallsBack) {
  write_text("a", "unaligned");
  EXPECT_EQ(read_text("a", Access::kDirect), "unaligned");
}

TEST_P(PosixFileSystemTest, CreateFileRejectsExistingFile) {
  write_text("a", "kept");
  EXPECT_THAT(catch_error([&] { file_system.create_file(root / "a", {}); })->what(),
              HasSubstr(root / "a"));
  EXPECT_EQ(read_text("a"), "kept");
}

TEST_P(PosixFileSystemTest, RenameReplacesFileButNotNonEmptyDirectory) {
  write_text("a", "new");
  write_text("b", "old");
  file_system.rename(root / "a", root / "b");
  EXPECT_EQ(read_text("b"), "new");
  file_system.create_directory(root / "c", {});
  write_text("d/kept", "kept");
  EXPECT_TRUE(catch_error([&] { file_system.try_rename_directory(root / "c", root / "d"); }));
  EXPECT_TRUE(catch_error([&] { file_system.rename(root / "absent", root / "b"); }));
  EXPECT_TRUE(catch_error([&] { file_system.remove(root / "d"); }));
  EXPECT_THAT(file_system.list_directory(root), ::testing::UnorderedElementsAre("b", "c", "d"));
}

TEST_P(PosixFileSystemTest, LockExcludesThisAndOtherProcessesUntilReleased) {
  const auto can_lock_in_child = [&] {
    if (fork() == 0) _exit(file_system.try_lock(root / "lock") ? 0 : 1);
    int status = 0;
    wait(&status);
    return status == 0;
  };
  auto lock = file_system.try_lock(root / "lock");
  ASSERT_NE(lock, nullptr);
  EXPECT_EQ(file_system.try_lock(root / "lock"), nullptr);
  EXPECT_FALSE(can_lock_in_child());
  lock.reset();
  EXPECT_TRUE(can_lock_in_child());
  EXPECT_NE(file_system.try_lock(root / "lock"), nullptr);
}

TEST_P(PosixFileSystemTest, StagingFilesOfEarlierReleasesAreRecovered) {
  const Path staging_root = get_staging_root("a", /*inside=*/false);
  write_text(staging_root / "lock", "");
  write_text(staging_root / "old", "displaced");
  write_text(staging_root / "new/manifest.libckpt", "");
  write_text(staging_root / "save-0123456789abcdef/part-0123456789abcdef-00000.libckpt", "");
  EXPECT_EQ(resolve_pending_replacement(file_system, root / "a"), root / staging_root / "old");
  file_system.begin_transaction(root / "a", {.is_directory = false});
  EXPECT_EQ(read_text("a"), "displaced");
  EXPECT_THAT(file_system.list_directory(root), ::testing::ElementsAre("a"));
}

TEST_P(PosixFileSystemTest, LeaseOfAnotherHostIsRevokedOnlyAfterExpiry) {
  const Path lease =
      get_staging_root("a", /*inside=*/false) / "save-0123456789abcdef-0000000000000000-1-1";
  write_text(lease / "new", "unfinished");
  EXPECT_THAT(file_system.remove_stale_files(root).deleted, ::testing::IsEmpty());
  EXPECT_EQ(read_text(lease / "new"), "unfinished");

  const auto start = std::chrono::steady_clock::now();
  std::filesystem::last_write_time(root / lease, std::filesystem::file_time_type::clock::now() -
                                                     kLeaseDuration + std::chrono::seconds(2));
  commit_file("a", "new");
  EXPECT_GT(std::chrono::steady_clock::now() - start, std::chrono::milliseconds(900));
  EXPECT_THAT(file_system.list_directory(root), ::testing::ElementsAre("a"));
}

TEST(Lease, RenewalByAnotherHostRejectsWriter) {
  std::chrono::seconds age{4};
  const auto list_leases = [&] {
    return std::vector<LeaseInfo>{
        {"save-0123456789abcdef-0000000000000000-1-1", std::exchange(age, {})}};
  };
  EXPECT_EQ(
      catch_error([&] { wait_for_revocable_leases("a", /*wait=*/true, list_leases); })->code(),
      ErrorCode::kBusy);
}

TEST(ResolvePath, NormalizesPathsAndRejectsUnsupportedUrls) {
  const TemporaryDirectory directory;
  const Path canonical = std::filesystem::canonical(directory.path);
  std::filesystem::create_directory_symlink(canonical, canonical / "link");
  EXPECT_EQ(resolve_path(canonical / "link/./new/"), canonical / "new");
  EXPECT_THAT(catch_error([] { resolve_path("gs:/bucket//a/"); })->what(),
              HasSubstr("\"gs://bucket/a\" is a URL"));
  EXPECT_TRUE(catch_error([] { resolve_path(""); }));
}

}  // namespace
}  // namespace ckpt::test
