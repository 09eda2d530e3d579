// Saves and restores with thousands of simulated ranks in one process, through the real planner and
// real files. Ranks run sequentially. Only rank 0's planning and commit, and one rank's restore,
// are timed.
#include <fmt/format.h>

#include <chrono>

#include "checkpoint/restore.h"
#include "checkpoint/save_leader.h"
#include "ckpt/formats/open.h"
#include "formats/native/part_writer.h"
#include "simulated_job.h"

namespace ckpt::bench {
namespace {

using Messages = SaveLeader::Messages;

constexpr int kTensorCount = 1000;

double measure_seconds(const auto& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return Seconds(std::chrono::steady_clock::now() - start).count();
}

struct SaveMetrics {
  double plan_seconds = 0;
  double commit_seconds = 0;
  size_t message_bytes = 0;  // Sent and received by one rank.
  size_t page_bytes = 0;
};

// `shards` holds each rank's ShardAssignment, from the last save if there was one.
SaveMetrics save_once(const SimulatedJob& job, const Path& path, Messages& shards) {
  const int rank_count = static_cast<int>(shards.size());
  Storage& storage = get_default_storage();
  SaveLeader leader(storage, path);
  SaveMetrics metrics;
  const auto run_round = [&](Messages messages, const auto& decide) {
    metrics.message_bytes += messages[1].size();
    metrics.plan_seconds += measure_seconds([&] { messages = decide(std::move(messages)); });
    metrics.message_bytes += messages[1].size();
    return messages;
  };
  const Digest cached_plan_key =
      shards[0].empty() ? Digest{} : decode<ShardAssignment>(shards[0]).plan_key;
  const Messages responses =
      run_round(Messages(rank_count, encode(BeginSaveRequest{{}, {1, 1}, cached_plan_key})),
                [&](Messages gathered) { return leader.begin_save(std::move(gathered)); });
  if (decode<BeginSaveResponse>(responses[0]).list_shards) {
    for (int rank = 0; rank < rank_count; ++rank) shards[rank] = encode(job.make_listing(rank));
    shards = run_round(std::move(shards),
                       [&](Messages gathered) { return leader.plan_shards(std::move(gathered)); });
  }
  Messages messages = run_round(
      Messages(rank_count, encode(job.make_summary(/*include_tree=*/false))),
      [&](Messages gathered) {
        return leader.plan_writes(job.make_summary(/*include_tree=*/true), std::move(gathered));
      });
  for (int rank = 0; rank < rank_count; ++rank) {
    const State state = job.make_state(rank);
    PartPlan part =
        plan_part(state, FlatTree(state.tree), decode<ShardAssignment>(shards[rank]).writes,
                  decode<WriteAssignment>(messages[rank]));
    messages[rank] =
        encode(write_part(std::move(part), leader.transaction(), rank, {}, storage, {}, {}));
  }
  metrics.page_bytes = decode<WriteResult>(messages[1]).pages[0].size;
  metrics.commit_seconds =
      measure_seconds([&] { leader.commit(messages, {}, {}, *create_coordinator({}, "save")); });
  return metrics;
}

void print_measurements(const Path& path, int rank_count) {
  const SimulatedJob job(rank_count, kTensorCount);
  Messages shards(rank_count);
  const SaveMetrics first = save_once(job, path, shards);
  std::filesystem::remove_all(path);
  const SaveMetrics second = save_once(job, path, shards);

  const State target = job.make_state(rank_count / 2);
  const double restore_seconds = measure_seconds([&] {
    const auto source = open(path);
    const auto coordinator = create_coordinator({}, "restore");
    Restore(*source, target, {}, *coordinator).fill_in_place();
  });
  fmt::print("| {} | {:.2f} s | {:.2f} s | {:.1f} ms | {} kB | {} kB | {} kB, then {} kB |\n",
             rank_count, first.plan_seconds + first.commit_seconds,
             second.plan_seconds + second.commit_seconds, restore_seconds * 1e3,
             std::filesystem::file_size(path / kManifestName) / 1000, first.page_bytes / 1000,
             first.message_bytes / 1000, second.message_bytes / 1000);
  std::filesystem::remove_all(path);
}

}  // namespace
}  // namespace ckpt::bench

int main(int argc, char** argv) try {
  if (argc != 2 || std::filesystem::exists(argv[1])) {
    throw std::invalid_argument("usage: scale NEW_DIRECTORY");
  }
  fmt::print(
      "| Ranks | Plan and commit | With a cached plan | One rank's restore | Manifest | One rank's "
      "page | One "
      "rank's "
      "messages |\n| ---: | ---: | ---: | ---: | ---: | ---: | ---: |\n");
  for (const int rank_count : {256, 1024, 4096})
    ckpt::bench::print_measurements(argv[1], rank_count);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}
