// Saves and restores through a file system that delays every call, as NFS and Lustre do.
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "checkpoint/restore.h"
#include "ckpt/checkpoint/save.h"
#include "ckpt/formats/open.h"
#include "latency_file_system.h"

namespace ckpt::bench {
namespace {

using namespace std::chrono_literals;

constexpr int kRoundCount = 5;

struct Measurements {
  std::vector<double> seconds;
  int64_t call_count = 0;

  void measure_call(LatencyFileSystem& file_system, const auto& work) {
    const auto start = std::chrono::steady_clock::now();
    work();
    seconds.push_back(Seconds(std::chrono::steady_clock::now() - start).count());
    call_count = file_system.take_call_count();
  }

  double compute_median_ms() {
    std::ranges::sort(seconds);
    return seconds[seconds.size() / 2] * 1e3;
  }
};

void print_measurements(const Path& path, int64_t bytes, int64_t tensor_count) {
  std::vector<uint64_t> memory(bytes / 8);
  std::iota(memory.begin(), memory.end(), 0);
  const int64_t element_count = std::ssize(memory) / tensor_count;
  State state{Node::dict(), {}, {}};
  for (int64_t i = 0; i < tensor_count; ++i) {
    const View view =
        View::make_dense(memory.data() + i * element_count, Box::from_shape({element_count}), 8);
    state.tree.add(Node::string(std::to_string(i)),
                   state.add(Tensor::from_view({"uint64", 8}, view)));
  }
  std::array<Measurements, 2> saves;
  std::array<Measurements, 2> restores;
  for (int iteration = 0; iteration < 2 * kRoundCount; ++iteration) {
    LatencyFileSystem file_system(iteration % 2 * 5ms);
    saves.at(iteration % 2).measure_call(file_system, [&] {
      save(state, path, *create_coordinator({}, "save"), {}, file_system);
    });
    restores.at(iteration % 2)
        .measure_call(file_system, [&] {  // Cold, because the save bypassed the page cache.
          Restore(*open(path, file_system), state, {}, *create_coordinator({}, "restore"))
              .fill_in_place();
        });
    std::filesystem::remove_all(path);
    sync();
  }
  for (auto [name, runs] : {std::pair("Save", saves), {"Cold restore", restores}}) {
    fmt::print("| {}, {:.1f} GB in {} tensors | {:.0f} ms | {:.0f} ms | {:.0f}% | {} |\n", name,
               bytes / 1e9, tensor_count, runs[0].compute_median_ms(), runs[1].compute_median_ms(),
               100 * runs[0].compute_median_ms() / runs[1].compute_median_ms(), runs[1].call_count);
  }
}

}  // namespace
}  // namespace ckpt::bench

int main(int argc, char** argv) try {
  if (argc != 2 || std::filesystem::exists(argv[1])) {
    throw std::invalid_argument("usage: latency NEW_DIRECTORY");
  }
  fmt::print("| | No delay | 5 ms a call | Speed kept | Calls |\n");
  fmt::print("| --- | ---: | ---: | ---: | ---: |\n");
  ckpt::bench::print_measurements(argv[1], 1'500'000'000, 500);
  ckpt::bench::print_measurements(argv[1], 1'500'000'000, 20'000);
  ckpt::bench::print_measurements(argv[1], 6'000'000'000, 500);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}
