// Checks a path in a new directory below it. All ranks write one file each in a shared transaction,
// save a small checkpoint and overwrite it, and then restore it and read their files back. Every
// storage call runs in a child process, because an unresponsive file server blocks its callers
// indefinitely.
#include <algorithm>
#include <array>
#include <map>
#include <numeric>
#include <optional>
#include <random>
#include <sstream>

#include "base/strings.h"
#include "base/throw_error.h"
#include "checkpoint/train_state/calls.h"
#include "ckpt/checkpoint/buffer.h"
#include "ckpt/checkpoint/calls.h"
#include "ckpt/checkpoint/save.h"
#include "doctor/checks/check_process.h"
#include "doctor/checks/checks.h"
#include "doctor/checks/relay_coordinator.h"
#include "doctor/format_text.h"
#include "planning/index/manifest.h"
#include "storage/file_bytes.h"
#include "storage/staging.h"

namespace ckpt::doctor {
namespace {

constexpr int64_t kBlockBytes = 4 << 20;
constexpr int64_t kSmallBlockBytes = 16 * kDirectAlignment;
constexpr int64_t kMaxRankBytes = 256 << 20;
constexpr int64_t kMaxTotalBytes = int64_t{4} << 30;
constexpr double kLowSpaceBytes = 1 << 30;
constexpr int64_t kTestElementCount = 1024;

// Indices into StepResult::numbers. The free space is negative if the storage has no limit.
enum Measurement { kFreeBytes, kFileBytes, kWriteSeconds, kReadSeconds, kMeasurementCount };

struct alignas(kDirectAlignment) TestBlock {
  std::array<uint64_t, kBlockBytes / sizeof(uint64_t)> words;

  std::span<std::byte> get_bytes(int64_t size) {
    return std::as_writable_bytes(std::span(words)).first(size);
  }
};

// The contents are random, so that the storage cannot compress them.
std::unique_ptr<TestBlock> make_test_block(int rank) {
  auto block = std::make_unique<TestBlock>();
  std::ranges::generate(block->words, std::mt19937_64(rank));
  return block;
}

// One tensor for each rank, which only that rank saves.
using TestValues = std::map<int, std::vector<float>>;

TestValues make_test_values(const std::vector<int>& ranks, int version) {
  TestValues values;
  for (const int rank : ranks) {
    values[rank].resize(kTestElementCount);
    std::iota(values[rank].begin(), values[rank].end(), static_cast<float>(rank + version));
  }
  return values;
}

TrainState make_test_state(TestValues& values) {
  TrainState state;
  for (auto& [rank, tensor] : values) {
    state.add(fmt::format("rank{}", rank), Buffer(tensor.data(), {kTestElementCount}));
  }
  return state;
}

// Each function runs in a child process.
struct DirectoryTest {
  Path path;
  std::string nonce;
  int rank = 0;
  int world_size = 1;

  [[nodiscard]] Path get_path(std::string_view name = {}) const {
    const Path directory = resolve_path(path) / fmt::format("{}doctor-{}", kHiddenPrefix, nonce);
    return name.empty() ? directory : directory / name;
  }

  [[nodiscard]] Path get_checkpoint_path() const {
    return get_path(fmt::format("checkpoint-{}", list_group_ranks(rank, world_size)[0]));
  }

  // Returns the number of missing directories at the end of `path`. All ranks look up the
  // checkpoint before it exists, as a training loop does, so that clients cache its absence.
  [[nodiscard]] StepResult count_missing_directories() const {
    Storage& storage = get_default_storage();
    storage.get_file_type(get_checkpoint_path());
    Path existing = resolve_path(path);
    double missing_count = 0;
    for (; storage.get_file_type(existing) == FileType::kMissing; ++missing_count) {
      existing = existing.parent_path();
    }
    if (storage.get_file_type(existing) != FileType::kDirectory) {
      throw_error(ErrorCode::kInvalid, "{} is not a directory.", quote_string(existing.native()));
    }
    return {.numbers = {missing_count}};
  }

  // Sends the token of the shared transaction, and commits it when `parent` sends a message.
  void run_leader(const Subprocess::Channel& parent) const {
    const auto transaction = get_default_storage().begin_transaction(get_path("parts"), {});
    parent.send(encode(StepResult{.data = transaction->get_token()}));
    std::istringstream sizes(parent.receive());
    int64_t size = 0;
    for (int writer = 0; sizes >> size; ++writer) {
      if (transaction->add_remote_file(make_part_name(transaction->id(), writer), size)) continue;
      throw_error(ErrorCode::kIo, "rank 0 does not see all of the file that rank {} wrote.",
                  writer);
    }
    write_and_close(*transaction->create_index_file("index"), std::to_string(transaction->id()));
    transaction->commit();
    parent.send(encode(StepResult{}));
  }

  [[nodiscard]] StepResult write_file(const std::string& token, Seconds max_duration) const {
    Storage& storage = get_default_storage();
    if (storage.get_file_type(get_path()) != FileType::kDirectory) {
      return {
          .findings = {{"unshared_folder",
                        fmt::format("{} is not the directory that rank 0 sees: a file that rank 0 "
                                    "wrote there is absent.",
                                    quote_string(resolve_path(path).string())),
                        "Use an absolute path on a file system that all nodes share, not a "
                        "node's local disk."}}};
    }
    const auto transaction = storage.join_transaction(get_path("parts"), token);
    const auto free_bytes =
        is_uri(path) ? -1 : static_cast<int64_t>(std::filesystem::space(get_path()).available);
    const int64_t total_bytes =
        free_bytes < 0 ? kMaxTotalBytes : std::min(kMaxTotalBytes, free_bytes / 4);
    const int64_t max_bytes = std::min(kMaxRankBytes, total_bytes / world_size);
    const int64_t block_bytes = max_bytes >= kBlockBytes ? kBlockBytes : kSmallBlockBytes;
    const std::unique_ptr<TestBlock> block = make_test_block(rank);
    const auto file = transaction->create_file(make_part_name(transaction->id(), rank));
    const Time start = now();
    int64_t size = 0;
    do {
      file->write(size, block->get_bytes(block_bytes), Access::kDirect);
      size += block_bytes;
    } while (size + block_bytes <= max_bytes && now() < start + max_duration);
    file->sync_and_close();
    return {.numbers = {static_cast<double>(free_bytes), static_cast<double>(size),
                        (now() - start).count(), 0}};
  }

  void save_checkpoint(const Subprocess::Channel& parent) const {
    for (const int version : {1, 2}) {
      TestValues values = make_test_values({rank}, version);
      const TrainState state = make_test_state(values);
      SaveInput input = capture_state(state, /*overlap=*/false);
      save(std::move(input.state), get_checkpoint_path(),
           *create_relay_coordinator(parent, rank, world_size));
    }
    parent.send(encode(StepResult{}));
  }

  // Completes `measurements`, the numbers from write_file().
  [[nodiscard]] StepResult read_back(std::vector<double> measurements) const {
    const std::vector<int> group_ranks = list_group_ranks(rank, world_size);
    TestValues values = make_test_values(group_ranks, 0);
    restore(make_test_state(values), get_checkpoint_path());
    Storage& storage = get_default_storage();
    const std::unique_ptr<ReadableFile> index = storage.open(get_path("parts") / "index");
    const std::unique_ptr<ReadableFile> file =
        index ? storage.open(get_path("parts") /
                             make_part_name(std::stoull(read_bytes(*index, 0, 32)), rank))
              : nullptr;
    if (!file)
      throw_error(ErrorCode::kIo, "a file that rank 0 has committed there cannot be opened.");
    const auto size = static_cast<int64_t>(measurements[kFileBytes]);
    const auto block = std::make_unique<TestBlock>();
    const Time start = now();
    int64_t read_size = 0;
    for (int64_t offset = 0; offset < size; offset += kBlockBytes) {
      read_size += file->read(offset, block->get_bytes(kBlockBytes), Access::kDirect);
    }
    measurements[kReadSeconds] = (now() - start).count();
    if (values != make_test_values(group_ranks, 2) || read_size != size ||
        !std::ranges::equal(block->get_bytes(kSmallBlockBytes),
                            make_test_block(rank)->get_bytes(kSmallBlockBytes))) {
      throw_error(ErrorCode::kIo, "the data that was read back differs from what was written.");
    }
    return {.numbers = std::move(measurements)};
  }

  // Also removes the last `created_count` directories of `path`, if they are empty.
  void remove_files(int created_count) const {
    if (is_uri(path)) {
      Storage& storage = get_default_storage();
      storage.remove_stale_files(get_path());
      for (const std::string& name : storage.list_directory(get_path())) {
        std::vector<std::string> names = storage.list_directory(get_path(name));
        std::erase_if(names,
                      [](const std::string& entry) { return entry.starts_with(kHiddenPrefix); });
        storage.remove_checkpoint(get_path(name), names);
      }
      return;
    }
    std::error_code ignored;
    std::filesystem::remove_all(get_path(), ignored);
    for (Path directory = resolve_path(path); created_count-- > 0;
         directory = directory.parent_path()) {
      std::filesystem::remove(directory, ignored);
    }
  }
};

// Merges the findings, with rank 0's `data`.
StepResult broadcast_leader_data(const StepResults& results) {
  return {.data = results[0].data, .findings = merge_findings(results)};
}

// Merges the findings, with the ranks' file sizes as `data`.
StepResult gather_file_sizes(const StepResults& results) {
  StepResult merged{.findings = merge_findings(results)};
  for (const StepResult& result : results) {
    if (!result.numbers.empty()) merged.data += fmt::format("{:.0f} ", result.numbers[kFileBytes]);
  }
  return merged;
}

StepResult summarize_measurements(const StepResults& results) {
  StepResult summary{.findings = merge_findings(results)};
  if (std::ranges::any_of(results, [](const StepResult& result) {
        return result.numbers.size() != kMeasurementCount;
      })) {
    return summary;
  }
  std::array<double, kMeasurementCount> totals{results[0].numbers[kFreeBytes], 0, 1e-9, 1e-9};
  for (const StepResult& result : results) {
    totals[kFileBytes] += result.numbers[kFileBytes];
    for (const Measurement index : {kWriteSeconds, kReadSeconds}) {
      totals[index] = std::max(totals[index], result.numbers[index]);
    }
  }
  const double free_bytes = totals[kFreeBytes];
  summary.text = fmt::format(
      "{}{} wrote {} at {}/s, and read it at {}/s; a save and a restore succeeded on all ranks",
      free_bytes < 0 ? "" : format_binary_size(free_bytes) + " free; ",
      pluralize(std::ssize(results), "rank"), format_binary_size(totals[kFileBytes]),
      format_binary_size(totals[kFileBytes] / totals[kWriteSeconds]),
      format_binary_size(totals[kFileBytes] / totals[kReadSeconds]));
  if (free_bytes >= 0 && free_bytes < kLowSpaceBytes) {
    summary.findings.push_back(
        {"full_folder",
         fmt::format("The directory has only {} free.", format_binary_size(free_bytes)),
         "Free enough space for one more checkpoint than you keep, or choose another directory.",
         false});
  }
  return summary;
}

}  // namespace

void check_directory(CheckContext& context, const Path& path) {
  const DirectoryTest test{path, context.membership.nonce, context.report.rank,
                           context.report.world_size};
  const std::string quoted_path = quote_string(path.string());
  const Seconds timeout = context.get_timeout();
  const Time deadline = now() + timeout;
  const auto run_step = [&](const std::function<StepResult()>& step) {
    return run_in_subprocess(step, deadline, context.job.options.interrupt);
  };
  // Collective. Stores the reduced result in `merged`, and returns whether no finding is fatal.
  StepResult merged;
  const auto share_result = [&](StepResult result, const ReduceFunction& reduce) {
    if (result.state == StepResult::kStalled) {
      result.findings = {
          {"bad_folder",
           fmt::format("{} did not respond within {:g} s.", quoted_path, timeout.count()),
           "Ask the administrator to check the mount and its server."}};
    } else if (result.state == StepResult::kFailed) {
      result.findings = {
          {"bad_folder", fmt::format("{} cannot be used: {}", quoted_path, result.text),
           "Choose a directory with free space that this user may write to, and mount it "
           "on every node and in the container (Apptainer's --bind)."}};
    }
    merged = context.exchange({std::move(result)}, reduce, deadline);
    context.add_findings(merged.findings);
    return std::ranges::none_of(merged.findings, &Finding::fatal);
  };

  const StepResult lookup = run_step([&] { return test.count_missing_directories(); });
  if (!share_result(lookup, broadcast_leader_data)) return;
  const auto missing_count = static_cast<int>(lookup.numbers.at(0));
  std::optional<CheckProcess> leader;
  const auto receive_from_leader = [&] {
    return leader ? leader->receive_result(deadline) : StepResult{};
  };
  const auto run_save = [&] {
    CheckProcess child([&](const Subprocess::Channel& parent) { test.save_checkpoint(parent); },
                       context.job.options.interrupt);
    for (StepResult result = child.receive_result(deadline);
         share_result(result, route_messages);) {
      if (!is_relay_round(merged)) return true;
      if (!is_relay_round(result)) continue;  // This rank's group has finished before another.
      child.send(merged.data);
      result = child.receive_result(deadline);
    }
    return false;
  };
  const auto run_test = [&] {
    if (test.rank == 0) {
      leader.emplace([&](const Subprocess::Channel& parent) { test.run_leader(parent); },
                     context.job.options.interrupt);
    }
    if (!share_result(receive_from_leader(), broadcast_leader_data)) return;
    const StepResult written =
        run_step([&] { return test.write_file(merged.data, std::min(timeout / 8, Seconds(2))); });
    if (!share_result(written, gather_file_sizes)) return;
    if (leader) leader->send(merged.data);
    if (!share_result(receive_from_leader(), broadcast_leader_data) || !run_save()) return;
    share_result(run_step([&] { return test.read_back(written.numbers); }), summarize_measurements);
    if (merged.text.empty()) return;
    context.add_note(
        "path", fmt::format("{}{}: {}", quoted_path,
                            missing_count > 0 ? " does not exist yet, and a save creates it" : "",
                            merged.text));
  };
  const auto remove_files = [&](Time until) {
    if (!leader) return;
    leader.reset();
    const auto step = [&] {
      test.remove_files(missing_count);
      return StepResult{};
    };
    run_in_subprocess(step, std::max(until, now() + Seconds(0.5)), {});
  };
  try {
    run_test();
  } catch (...) {
    remove_files(now());
    throw;
  }
  remove_files(deadline);
}

}  // namespace ckpt::doctor
