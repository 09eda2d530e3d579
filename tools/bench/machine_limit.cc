// Measures the hardware limit on checkpoint throughput: raw system calls and a digest, without a
// format, a commit or a user-space copy. Prints the duration of one run in seconds.
#include <fcntl.h>
#include <fmt/format.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <chrono>
#include <cstring>
#include <filesystem>
#include <string>
#include <system_error>

#include "base/parallel.h"
#include "codec/digest.h"

namespace {

void check_system_call(bool ok, const char* context) {
  if (!ok) throw std::system_error(errno, std::generic_category(), context);
}

// `mode` is "write" or "read" for direct I/O, or "copy" for reads from the page cache.
double measure_seconds(const std::string& mode, const char* path, size_t total_bytes,
                       size_t request_bytes, size_t thread_count) {
  const size_t request_count = (total_bytes + request_bytes - 1) / request_bytes;
  total_bytes = request_count * request_bytes;
  auto* buffer = static_cast<char*>(
      mmap(nullptr, total_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  check_system_call(buffer != MAP_FAILED, "mmap");
  madvise(buffer, total_bytes, MADV_HUGEPAGE);
  for (size_t offset = 0; offset < total_bytes; offset += 8) {
    const uint64_t random_value = (offset + 1) * 0x9e3779b97f4a7c15;
    std::memcpy(buffer + offset, &random_value, 8);
  }

  const bool is_write = mode == "write";
  struct statfs file_system{};
  check_system_call(
      statfs(std::filesystem::absolute(path).parent_path().c_str(), &file_system) == 0, path);
  const bool direct = mode != "copy" && file_system.f_type != TMPFS_MAGIC;
  const auto start = std::chrono::steady_clock::now();
  const int flags = (is_write ? O_WRONLY | O_CREAT | O_EXCL : O_RDONLY) | (direct ? O_DIRECT : 0);
  const int fd = open(path, flags, 0666);
  check_system_call(fd >= 0, path);
  if (is_write) fallocate(fd, 0, 0, static_cast<off_t>(total_bytes));
  ckpt::parallel_for(request_count, thread_count, {}, [&](size_t task, size_t /*worker*/) {
    char* data = buffer + task * request_bytes;
    const auto offset = static_cast<off_t>(task * request_bytes);
    if (!is_write) check_system_call(pread(fd, data, request_bytes, offset) > 0, "pread");
    ckpt::compute_digest(data, request_bytes);
    if (is_write)
      check_system_call(
          pwrite(fd, data, request_bytes, offset) == static_cast<ssize_t>(request_bytes), "pwrite");
  });
  if (is_write) check_system_call(fsync(fd) == 0, "fsync");
  close(fd);
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 6)
    throw std::invalid_argument(
        "usage: machine_limit write|read|copy FILE BYTES REQUEST_BYTES THREADS");
  fmt::print("{}\n", measure_seconds(argv[1], argv[2], std::stoull(argv[3]), std::stoull(argv[4]),
                                     std::stoull(argv[5])));
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}
