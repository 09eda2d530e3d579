// Faults in system calls. The linker redirects pread(), pwrite() and fsync() to this file.
#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <system_error>

#include "ckpt/formats/convert.h"
#include "ckpt/formats/open.h"
#include "support/helpers.h"

namespace {

constexpr int kShortTransfer = -1;

/// The fault of one call: an errno, or a short transfer. EINVAL applies only to direct transfers.
std::atomic<int> planned_fault = 0;
std::atomic<int> calls_until_fault = -1;

bool is_fault_due() { return planned_fault != 0 && calls_until_fault-- == 0; }

ssize_t transfer_with_fault(int fd, size_t size, const auto& call) {
  const bool direct = planned_fault != 0 && (fcntl(fd, F_GETFL) & O_DIRECT) != 0;
  if ((planned_fault == EINVAL && !direct) || !is_fault_due()) return call(size);
  if (planned_fault == kShortTransfer)
    return call(direct ? std::min<size_t>(size, 4096) : (size + 1) / 2);
  errno = planned_fault;
  return -1;
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the linker's names.
extern "C" {
ssize_t __real_pread(int fd, void* buffer, size_t size, off_t offset);
ssize_t __real_pwrite(int fd, const void* bytes, size_t size, off_t offset);
int __real_fsync(int fd);

ssize_t __wrap_pread(int fd, void* buffer, size_t size, off_t offset) {
  return transfer_with_fault(fd, size,
                             [&](size_t n) { return __real_pread(fd, buffer, n, offset); });
}

ssize_t __wrap_pwrite(int fd, const void* bytes, size_t size, off_t offset) {
  return transfer_with_fault(fd, size,
                             [&](size_t n) { return __real_pwrite(fd, bytes, n, offset); });
}

int __wrap_fsync(int fd) {
  if ((planned_fault != EIO && planned_fault != ENOSPC) || !is_fault_due()) return __real_fsync(fd);
  errno = planned_fault;
  return -1;
}
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

namespace ckpt::test {
namespace {

// A conversion reads and writes, and writes the native format as a save does.
class Transfers : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    save_on_one_rank(make_single_tensor_state(old_tensor.tensor()), directory.path / "old");
    save_on_one_rank(make_single_tensor_state(new_tensor.tensor()), directory.path / "new");
  }

  // Injects `fault` at each call of an overwrite in turn, and passes each outcome to `check`.
  // Returns the number of calls.
  int inject_at_each_call(int fault,
                          const std::function<void(const std::optional<Error>&)>& check) {
    const ConvertOptions options{.format = GetParam(), .force = true};
    for (int call = 0;; ++call) {
      SCOPED_TRACE(::testing::Message() << "fault " << fault << " at call " << call);
      convert(directory.path / "old", path, options);
      calls_until_fault = call;
      planned_fault = fault;
      const auto error = catch_error([&] { convert(directory.path / "new", path, options); });
      planned_fault = 0;
      if (calls_until_fault >= 0) return call;
      check(error);
    }
  }

  TemporaryDirectory directory;
  Path path = directory.path / "c";
  IndexTensor old_tensor{{10}};
  IndexTensor new_tensor{{(9 << 18) + 1}, 7};
};

INSTANTIATE_TEST_SUITE_P(, Transfers, ::testing::Values("ckpt", "torch"),
                         [](const auto& info) { return info.param; });

TEST_P(Transfers, ShortInterruptedOrRejectedDirectTransferIsRetried) {
  for (const int fault : {kShortTransfer, EINTR, EINVAL}) {
    const int call_count = inject_at_each_call(fault, [&](const std::optional<Error>& error) {
      EXPECT_FALSE(error) << error.value_or(Error({}, "")).what();
      EXPECT_TRUE(read_test_tensor(*open(path)) == new_tensor.values);
    });
    // The temporary directory may not support direct I/O.
    EXPECT_TRUE(call_count > 3 || fault == EINVAL);
    RecordProperty("calls_with_fault_" + std::to_string(fault), call_count);
  }
}

TEST_P(Transfers, FailedTransferOrSyncReportsCauseAndLeavesCompleteCheckpoint) {
  for (const int fault : {EIO, ENOSPC}) {
    int failure_count = 0;
    inject_at_each_call(fault, [&](const std::optional<Error>& error) {
      const std::vector<int32_t> found = read_test_tensor(*open(path));
      EXPECT_TRUE(found == new_tensor.values || (error && found == old_tensor.values));
      if (!error) return;
      ++failure_count;
      EXPECT_THAT(error->what(), HasSubstr(std::generic_category().message(fault)));
    });
    EXPECT_GT(failure_count, 3);
  }
}

}  // namespace
}  // namespace ckpt::test
