#include "device/host/host_memory.h"

#include <fstream>

#include "support/helpers.h"

namespace ckpt::test {
namespace {

class HostMemory : public ::testing::Test {
 protected:
  HostMemory() { write("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable:   1000 kB\n"); }

  void write(const Path& name, const std::string& text) const {
    std::filesystem::create_directories((root_.path / name).parent_path());
    std::ofstream(root_.path / name) << text;
  }

  TemporaryDirectory root_;
};

TEST_F(HostMemory, NoLimitReturnsMemAvailable) {
  write("proc/self/cgroup", "0::/job\n");
  write("sys/fs/cgroup/job/memory.max", "max\n");
  EXPECT_EQ(get_available_memory(root_.path), 1024000);
}

TEST_F(HostMemory, ParentLimitAppliesAndPageCacheIsAvailable) {
  write("proc/self/cgroup", "0::/job/task\n");
  write("sys/fs/cgroup/job/task/memory.max", "max\n");
  write("sys/fs/cgroup/job/memory.max", "5000\n");
  write("sys/fs/cgroup/job/memory.current", "4000\n");
  write("sys/fs/cgroup/job/memory.stat", "anon 3700\ninactive_file 100\nactive_file 200\n");
  EXPECT_EQ(get_available_memory(root_.path), 1300);
}

TEST_F(HostMemory, CgroupV1ContainerUsesMountRoot) {
  write("proc/self/cgroup", "5:cpu,cpuacct:/other\n4:memory:/docker/abc\n0::/\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n");
  write("sys/fs/cgroup/memory/memory.usage_in_bytes", "4000\n");
  write("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 100\n");
  EXPECT_EQ(get_available_memory(root_.path), 1100);
}

}  // namespace
}  // namespace ckpt::test
