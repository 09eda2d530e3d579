// Each operation is interrupted at each of its storage calls in turn, on each simulated backend: by
// one failure, by the death of the process, by a power loss, and by a second writer.
#include <atomic>
#include <ranges>
#include <thread>

#include "ckpt/checkpoint/save.h"
#include "ckpt/formats/convert.h"
#include "ckpt/formats/open.h"
#include "ckpt/manager/manager.h"
#include "manager/remove.h"
#include "manager/step_directory.h"
#include "planning/index/manifest.h"
#include "storage/file_bytes.h"
#include "storage/tree_transaction.h"
#include "support/helpers.h"
#include "support/simulated_storage.h"

namespace ckpt::test {
namespace {

using ::testing::AnyOf;
using ::testing::Contains;
using ::testing::Not;
using ::testing::StartsWith;

constexpr int kAbsent = 0;
const Path kTarget = "/bucket/runs/last";

void discard_message(const std::string& /*message*/) {}

// A state with one tensor that depends on `number`, and a larger one that does not.
struct StateVersion {
  explicit StateVersion(int number) : changing({100}, number) {}

  State make_state() {
    State state = make_single_tensor_state(changing.tensor());
    state.tree.add(Node::string("frozen"), state.add(frozen.tensor()));
    return state;
  }

  IndexTensor changing;
  IndexTensor frozen{{20'000}};
};

// Throws unless `path` holds one complete version, or nothing.
int read_version(const Path& path, Storage& storage) {
  std::unique_ptr<Source> source;
  const std::optional<Error> error = catch_error([&] { source = open(path, storage); });
  if (error && error->code() == ErrorCode::kNotFound) return kAbsent;
  if (error) throw Error(*error);
  for (const Error& problem : source->verify({})) throw Error(problem);
  const std::vector<int32_t> values = read_test_tensor(*source);
  EXPECT_EQ(values, IndexTensor({100}, values[0]).values);
  return values[0];
}

using WriteFunction = std::function<void(Storage& storage, int number, const Path& path)>;

void save_version(Storage& storage, int number, const Path& path) {
  StateVersion version(number);
  save(version.make_state(), path, *create_coordinator({.log = discard_message}, "save"), {},
       storage);
}

void save_step_version(Storage& storage, int number, const Path& path) {
  read_version(path, storage);  // A Manager deletes only the steps that its process has read.
  Manager manager(
      path, {.retention = {.keep = 1}, .reuse = true, .group = {.log = discard_message}}, storage);
  StateVersion version(number);
  manager.save(number, [&] { return SaveInput{version.make_state()}; }).result();
}

WriteFunction make_converter(const std::string& format, int64_t max_shard_bytes = 0) {
  return [=](Storage& storage, int number, const Path& path) {
    const Path input = "/bucket/inputs/" + std::to_string(number);
    convert(input, path,
            {.format = format, .max_shard_bytes = max_shard_bytes, .force = true, .log = {}},
            storage);
  };
}

// Unlike a forced conversion, this rejects a directory that contains anything but a checkpoint.
WriteFunction make_saver(const std::string& format) {
  return [=](Storage& storage, int number, const Path& path) {
    StateVersion version(number);
    save_as(version.make_state(), path, format,
            *create_coordinator({.log = discard_message}, "save"), storage);
  };
}

const WriteFunction kWriteShards = make_converter("safetensors", 1000);

void create_empty_directory(Storage& storage, int /*number*/, const Path& path) {
  if (auto* file_system = dynamic_cast<FileSystem*>(&storage))
    file_system->create_directories(path);
}

void write_text_file(Storage& storage, const Path& path, const std::string& text) {
  const auto transaction = storage.begin_transaction(path, {.is_directory = false});
  write_and_close(*transaction->create_index_file(), text);
  transaction->commit();
}

void create_model_directory(Storage& storage, int number, const Path& path) {
  kWriteShards(storage, number, path);
  write_text_file(storage, path / "config.json", "{}");
  if (auto* file_system = dynamic_cast<FileSystem*>(&storage)) file_system->sync_directory(path);
}

void remove_version(Storage& storage, int /*number*/, const Path& path) {
  remove_checkpoint(path, {discard_message, discard_message}, storage);
}

void clean_up_and_save(Storage& storage, int number, const Path& path) {
  storage.remove_stale_files(path.parent_path());
  save_version(storage, number, path);
}

// A tree has fixed names, a name that depends on its version, and subdirectories.
std::vector<std::string> list_tree_files(int number) {
  return {"index", "weights", "state/nested/data", "only-" + std::to_string(number)};
}

void write_tree(Storage& storage, int number, const Path& path) {
  const auto transaction = begin_tree_transaction(storage, path);
  for (const std::string& name : list_tree_files(number) | std::views::reverse) {
    const Path file = transaction->get_output_path() / name;
    auto* file_system = dynamic_cast<FileSystem*>(&storage);
    if (file_system == nullptr) {
      write_text_file(storage, file, std::to_string(number));
      continue;
    }
    // Fewer calls than a transaction, which other scenarios interrupt.
    file_system->create_directories(file.parent_path());
    write_and_close(*file_system->create_file(file, {}), std::to_string(number));
    file_system->sync_directory(file.parent_path());
  }
  std::vector<std::string> old_names = list_tree_files(1);
  old_names.append_range(std::array{"only-2", "only-3"});
  transaction->commit(old_names, "index");
}

void create_tree_with_user_file(Storage& storage, int number, const Path& path) {
  write_tree(storage, number, path);
  write_text_file(storage, path / "config.json", "{}");
}

void remove_tree(Storage& storage, int /*number*/, const Path& path) {
  begin_tree_transaction(storage, path)->remove_target({"index"});
}

// A tree without its index file counts as absent.
int read_tree_version(const Path& path, Storage& storage) {
  const auto read_number = [&](const std::string& name) {
    const std::unique_ptr<ReadableFile> file = storage.open(path / name);
    return file ? std::stoi(read_bytes(*file, 0, file->size())) : kAbsent;
  };
  const int number = read_number("index");
  auto* file_system = dynamic_cast<CrashFileSystem*>(&storage);
  if (number == kAbsent) {
    if (file_system != nullptr && file_system->has_directory_renames) {
      EXPECT_EQ(storage.get_file_type(path), FileType::kMissing);
    }
    return kAbsent;
  }
  for (const std::string& name : list_tree_files(number))
    EXPECT_EQ(read_number(name), number) << name;
  EXPECT_EQ(read_number("only-1") + read_number("only-2") + read_number("only-3"), number);
  return number;
}

struct Scenario {
  std::string name;
  WriteFunction first;  ///< Empty for a new path.
  WriteFunction second;
  WriteFunction third = second;
  bool changes_type = false;  ///< From a file to a directory, or the reverse.
  int second_version = 2;
  bool is_tree = false;
};

enum class Fault { kOneFailure, kLostResponse, kProcessDeath, kPowerLoss, kPartialPowerLoss };

class CrashConsistency : public ::testing::TestWithParam<std::tuple<Scenario, std::string>> {
 protected:
  int read_target(Storage& storage) const {
    return (scenario.is_tree ? read_tree_version : read_version)(kTarget, storage);
  }

  // Returns the version at kTarget.
  int prepare_storage(SimulatedStorage& simulated) const {
    for (int number = 1; number <= 3 && !scenario.is_tree; ++number) {
      save_version(simulated.get(), number, "/bucket/inputs/" + std::to_string(number));
    }
    if (scenario.first) scenario.first(simulated.get(), 1, kTarget);
    return read_target(simulated.get());
  }

  // Returns whether the operation reached call number `fault_index`.
  bool run_with_fault(Fault fault, int fault_index, std::mt19937& random) const {
    SimulatedStorage simulated(backend);
    Storage& storage = simulated.get();
    const int old_version = prepare_storage(simulated);
    const FileType config_type = storage.get_file_type(kTarget / "config.json");

    std::atomic<int> call_count = 0;
    const auto inject_fault = [&] {
      const int index = call_count++;
      if (index == fault_index || (index > fault_index && fault >= Fault::kProcessDeath)) {
        throw Error(ErrorCode::kIo, "injected fault");
      }
    };
    if (fault == Fault::kLostResponse) {
      simulated.object_store.after_change = inject_fault;
    } else {
      simulated.set_before_change(inject_fault);
    }
    const bool succeeded = !catch_error([&] { scenario.second(storage, 2, kTarget); });
    simulated.set_before_change(simulated.object_store.after_change = [] {});
    if (fault >= Fault::kPowerLoss) {
      simulated.file_system.simulate_power_loss(fault == Fault::kPartialPowerLoss ? &random
                                                                                  : nullptr);
    }
    if (scenario.is_tree) {
      read_target(storage);  // Before the recovery, it is complete or has no index file.
      for (const Path& directory : {kTarget.parent_path(), kTarget}) {
        EXPECT_THAT(recover_trees(storage, directory).errors, ::testing::IsEmpty());
      }
    }
    for (const int64_t step : {1, 2}) {  // The Manager reports this kind as corruption.
      EXPECT_NE(StepDirectory(storage, kTarget).classify_entry(step),
                StepDirectory::EntryKind::kMissingManifest);
    }
    const int found = read_target(storage);
    EXPECT_TRUE(found == scenario.second_version || (!succeeded && found == old_version))
        << "found " << found;

    scenario.third(storage, 3, kTarget);
    EXPECT_EQ(storage.list_directory(kTarget.parent_path()), std::vector<std::string>{"last"});
    EXPECT_TRUE(simulated.object_store.list_uploads("").empty());
    if (storage.get_file_type(kTarget) == FileType::kDirectory) {
      EXPECT_THAT(storage.list_directory(kTarget), Not(Contains(StartsWith(".libckpt-"))));
    }
    simulated.file_system.simulate_power_loss();
    EXPECT_EQ(storage.get_file_type(kTarget / "config.json"), config_type);
    EXPECT_EQ(read_target(storage), 3);
    return call_count > fault_index;
  }

  // Without directory renames, a change of type must be rejected and change nothing.
  [[nodiscard]] bool check_rejection() const {
    SimulatedStorage simulated(backend);
    if (!scenario.changes_type || simulated.file_system.has_directory_renames) return false;
    prepare_storage(simulated);
    EXPECT_THAT(catch_error([&] { scenario.second(simulated.get(), 2, kTarget); }).value().what(),
                HasSubstr("cannot rename directories"));
    EXPECT_EQ(read_target(simulated.get()), 1);
    return true;
  }

  // Returns whether the second writer committed. A process runs one Manager save at a time, so the
  // rival of that is another Manager's cleanup.
  bool run_rival(Storage& storage) const {
    if (scenario.name != "FirstStep" && scenario.name != "Rotation") {
      return !catch_error([&] { scenario.third(storage, 3, kTarget); });
    }
    catch_error([&] { storage.remove_stale_files(kTarget); });
    return false;
  }

  Scenario scenario = std::get<0>(GetParam());
  std::string backend = std::get<1>(GetParam());
};

TEST_P(CrashConsistency, FaultLeavesOldOrNewCheckpointAndNextWriteSucceeds) {
  if (check_rejection()) return;
  std::mt19937 random(1);
  const std::vector<Fault> faults =
      backend == "ObjectStore"
          ? std::vector{Fault::kOneFailure, Fault::kLostResponse, Fault::kProcessDeath}
          : std::vector{Fault::kOneFailure, Fault::kProcessDeath, Fault::kPowerLoss,
                        Fault::kPartialPowerLoss};
  for (const Fault fault : faults) {
    int index = 0;
    for (bool was_reached = true; was_reached && !HasFailure(); ++index) {
      SCOPED_TRACE(::testing::Message()
                   << "fault " << static_cast<int>(fault) << " at call " << index);
      EXPECT_NO_THROW(was_reached = run_with_fault(fault, index, random));
    }
    EXPECT_GT(index, 2);
  }
}

// The first writer stalls at each call in turn, while a second revokes its lease and writes. A
// reader checks the path before every later call of either writer.
TEST_P(CrashConsistency, RevocationAtAnyCallLeavesOneCompleteCheckpoint) {
  if (check_rejection()) return;
  if (scenario.is_tree && backend == "ObjectStore") {
    GTEST_SKIP() << "a revoked writer can still delete or create an object with a fixed name";
  }
  for (int race_index = 0; !HasFailure(); ++race_index) {
    SCOPED_TRACE(::testing::Message() << "second writer at call " << race_index);
    SimulatedStorage simulated(backend);
    simulated.disable_exclusion();
    Storage& storage = simulated.get();
    const int old_version = prepare_storage(simulated);
    std::atomic<int> call_count = 0;
    bool has_rival_committed = false;
    simulated.set_before_change([&] {
      const int index = call_count++;
      if (index == race_index) has_rival_committed = run_rival(storage);
      if (index <= race_index) return;
      const auto error = catch_error([&] {
        const int version = read_target(storage);
        if (scenario.is_tree && version == kAbsent) return;
        EXPECT_THAT(version, AnyOf(old_version, scenario.second_version, 3));
      });
      // Calls on several threads can make the reader concurrent with a change.
      EXPECT_TRUE(!error || error->code() == ErrorCode::kChanged) << error->what();
    });
    const bool succeeded = !catch_error([&] { scenario.second(storage, 2, kTarget); });
    simulated.set_before_change([] {});
    const int found = read_target(storage);
    if (succeeded || has_rival_committed) {
      EXPECT_THAT(found, AnyOf(scenario.second_version, 3));
    }
    if (call_count <= race_index) break;
  }
}

INSTANTIATE_TEST_SUITE_P(
    , CrashConsistency,
    ::testing::Combine(
        ::testing::Values(
            Scenario{"FirstSave", {}, save_version},
            Scenario{"Overwrite", save_version, save_version},
            Scenario{"SaveOverTorchFile", make_converter("torch"), save_version, save_version,
                     true},
            Scenario{"FirstStep", {}, save_step_version},
            Scenario{"Rotation", save_step_version, save_step_version},
            Scenario{"Removal", save_version, remove_version, clean_up_and_save, false, kAbsent},
            Scenario{"DcpRemoval", make_saver("dcp"), remove_version, clean_up_and_save, false,
                     kAbsent},
            Scenario{"FirstConversion", {}, make_converter("safetensors")},
            Scenario{"ConversionOverFile", make_converter("torch"), make_converter("torch")},
            Scenario{"ConversionOverNative", save_version, make_converter("ckpt")},
            Scenario{"ShardsOverDcp", make_converter("dcp"), kWriteShards},
            Scenario{"SaveOverDcp", make_converter("dcp"), save_version},
            Scenario{"FirstDcp", {}, make_saver("dcp")},
            Scenario{"DcpOverDcp", make_saver("dcp"), make_saver("dcp")},
            Scenario{"DcpOverNative", save_version, make_saver("dcp")},
            Scenario{"FileOverNativeThenNative", save_version, make_saver("torch"), save_version,
                     true},
            Scenario{"OneFileOverShards", kWriteShards, make_saver("safetensors")},
            Scenario{"OneFileOverDcp", make_converter("dcp"), make_saver("safetensors")},
            Scenario{"ShardsIntoEmptyDirectory", create_empty_directory, kWriteShards},
            Scenario{"ShardsIntoModelDirectory", create_model_directory, kWriteShards},
            Scenario{"FirstTree", {}, write_tree, write_tree, false, 2, true},
            Scenario{"TreeOverTree", create_tree_with_user_file, write_tree, write_tree, false, 2,
                     true},
            Scenario{"TreeRemoval", write_tree, remove_tree, write_tree, false, kAbsent, true}),
        ::testing::ValuesIn(kSimulatedBackends)),
    [](const auto& info) { return std::get<0>(info.param).name + "On" + std::get<1>(info.param); });

class SimulatedBackend : public ::testing::TestWithParam<std::string> {};

INSTANTIATE_TEST_SUITE_P(, SimulatedBackend, ::testing::ValuesIn(kSimulatedBackends),
                         [](const auto& info) { return info.param; });

TEST_P(SimulatedBackend, InterruptedMoveLeavesCheckpointAtOnePath) {
  const Path destination = "/bucket/runs/moved";
  for (int fault_index = 0;; ++fault_index) {
    SimulatedStorage simulated(GetParam());
    Storage& storage = simulated.get();
    save_version(storage, 1, kTarget);
    std::atomic<int> call_count = 0;
    simulated.set_before_change([&] {
      if (call_count++ >= fault_index) throw Error(ErrorCode::kIo, "injected fault");
    });
    catch_error([&] { storage.move_checkpoint(kTarget, destination, std::string(kManifestName)); });
    simulated.file_system.simulate_power_loss();
    ASSERT_GE(read_version(kTarget, storage) + read_version(destination, storage), 1)
        << fault_index;
    if (call_count <= fault_index) break;
  }
}

TEST_P(SimulatedBackend, RacingWritersAndReaderSeeOneCompleteCheckpoint) {
  SimulatedStorage simulated(GetParam());
  simulated.disable_exclusion();
  Storage& storage = simulated.get();
  save_version(storage, 1, kTarget);
  std::atomic<int> commit_count = 0;
  std::vector<std::jthread> writers;
  for (const int number : {2, 3}) {
    writers.emplace_back([&, number](const std::stop_token& stop) {
      std::mt19937 random(number);
      while (!stop.stop_requested()) {
        const auto start = std::chrono::steady_clock::now();
        if (!catch_error([&] { save_version(storage, number, kTarget); })) ++commit_count;
        // Without a pause of comparable length, each writer would always revoke the other.
        std::this_thread::sleep_for((std::chrono::steady_clock::now() - start) * (random() % 5));
      }
    });
  }
  while (commit_count < 30 && !HasFailure()) {
    const auto error = catch_error([&] { EXPECT_NE(read_version(kTarget, storage), kAbsent); });
    EXPECT_TRUE(!error || error->code() == ErrorCode::kChanged) << error->what();
  }
  writers.clear();
  EXPECT_THAT(read_version(kTarget, storage), AnyOf(2, 3));
}

}  // namespace
}  // namespace ckpt::test
