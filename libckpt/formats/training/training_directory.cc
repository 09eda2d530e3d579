#include "formats/training/training_directory.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <optional>
#include <set>

#include "base/strings.h"
#include "base/throw_error.h"
#include "formats/composed_source.h"
#include "formats/deepspeed/deepspeed.h"
#include "formats/native/native_source.h"
#include "formats/safetensors/safetensors.h"
#include "formats/training/auxiliary_files.h"
#include "state/optimizer.h"
#include "state/training_directory.h"

namespace ckpt {
namespace {

constexpr std::string_view kNativeStateName = "training_state";
constexpr std::string_view kTrainerStateName = "trainer_state.json";
constexpr std::string_view kDeepSpeedTagFileName = "latest";

// An entry's name, and the stem of its file or DCP directory. Accelerate appends "_1", "_2" and so
// on for further objects, and to DCP directories "_0" too.
struct EntryFile {
  std::string_view stem;
  std::string_view entry;
  std::string_view dcp_key{};  // The only top-level key in its DCP directory.
};

constexpr std::array<EntryFile, 5> kEntryFiles = {
    {{"pytorch_model_fsdp", training_key::kModel, "model"},
     {"optimizer", training_key::kOptimizer, "optimizer"},
     {"scheduler", training_key::kScheduler},
     {"pytorch_model", training_key::kModel},
     {"model", training_key::kModel}}};

// The names of Trainer's and Accelerate's generator states, and the names that RNG() uses.
constexpr std::array<std::pair<std::string_view, std::string_view>, 5> kGeneratorKeys = {
    {{"cpu", "torch"},
     {"random_state", "python"},
     {"numpy_random_seed", "numpy"},
     {"torch_manual_seed", "torch"},
     {"torch_cuda_manual_seed", "cuda"}}};

// Returns N if `name` is `prefix`, a decimal number N, and `suffix`.
std::optional<int> parse_numbered_name(std::string_view name, std::string_view prefix,
                                       std::string_view suffix = {}) {
  if (!name.starts_with(prefix)) return std::nullopt;
  int number = 0;
  const auto [end, error] = std::from_chars(name.begin() + prefix.size(), name.end(), number);
  const bool is_valid = error == std::errc() && std::string_view(end, name.end()) == suffix &&
                        number >= 0 && number < kMaxSavedRanks;
  return is_valid ? std::optional(number) : std::nullopt;
}

bool is_accelerate_rng_name(const std::string& name) {
  return parse_numbered_name(name, "random_states_", ".pkl").has_value();
}

bool has_checkpoint_suffix(const std::string& name) {
  constexpr std::array kSuffixes = {".pt", ".pth", ".bin", ".pkl", ".safetensors"};
  return std::ranges::any_of(kSuffixes, [&](const char* suffix) { return name.ends_with(suffix); });
}

// Returns the subdirectory that DeepSpeed's file "latest" names, or an empty string.
std::string read_latest_tag(const PathProbe& directory) {
  if (!directory.contains(kDeepSpeedTagFileName)) return {};
  const PathProbe latest(directory.storage, directory.path / kDeepSpeedTagFileName);
  const std::string tag = latest.head.substr(0, latest.head.find_last_not_of(" \t\r\n") + 1);
  return is_safe_relative_path(tag) ? tag : std::string();
}

bool detect_training_directory(const PathProbe& directory) {
  const auto is_state_file = [](const std::string& name) {
    constexpr std::array kNames = {"optimizer.pt",  "optimizer.bin", "scheduler.pt",
                                   "scheduler.bin", "rng_state.pth", "zero_to_fp32.py"};
    return std::ranges::contains(kNames, name) || name == kChecksumsFileName ||
           parse_numbered_name(name, "rng_state_", ".pth") || is_accelerate_rng_name(name) ||
           is_deepspeed_file_name(name);
  };
  if (std::ranges::any_of(directory.names, is_state_file)) return true;
  // Published models often have a trainer_state.json too, and read as plain model directories.
  if (directory.contains(kTrainerStateName) &&
      directory.path.filename().native().starts_with("checkpoint-")) {
    return true;
  }
  if (directory.contains(kNativeStateName) && directory.contains(kTrainerStateName)) return true;
  const std::string tag = read_latest_tag(directory);
  return !tag.empty() &&
         std::ranges::any_of(PathProbe(directory.storage, directory.path / tag).names,
                             is_deepspeed_file_name);
}

std::string_view identify_writer(const PathProbe& directory) {
  if (directory.contains(kTrainerStateName) || directory.contains("training_args.bin") ||
      directory.contains("optimizer.pt")) {
    return training_format::kTrainer;
  }
  const bool is_deepspeed = directory.contains(kDeepSpeedTagFileName) ||
                            directory.contains("zero_to_fp32.py") ||
                            std::ranges::any_of(directory.names, is_deepspeed_file_name);
  return is_deepspeed && std::ranges::none_of(directory.names, is_accelerate_rng_name)
             ? training_format::kDeepSpeed
             : training_format::kAccelerate;
}

// Keys an optimizer's state by its groups' "param_names", if they name each parameter once.
void key_by_parameter_names(Node& optimizer) {
  std::map<Node, Node> names;
  std::set<std::string> unique_names;
  for (const OptimizerParameter& parameter : OptimizerView(optimizer, "").parameters) {
    if (parameter.declared_name.empty() || !unique_names.insert(parameter.declared_name).second)
      return;
    names.emplace(*parameter.key, Node::string(parameter.declared_name));
  }
  if (names.empty()) return;
  const auto rename = [&](Node& key) {
    if (const auto name = names.find(key); name != names.end()) key = name->second;
  };
  for (Node& group : optimizer.find(optimizer_key::kGroups)->children) {
    if (Node* keys = group.find(optimizer_key::kParams))
      std::ranges::for_each(keys->children, rename);
  }
  std::vector<Node>& state = optimizer.find(optimizer_key::kState)->children;
  for (size_t i = 0; i < state.size(); i += 2) rename(state[i]);
}

// Omits libckpt's files if Trainer or Accelerate has since saved into `directory`. They write their
// RNG file after the other state, and a save by libckpt deletes that file.
PathProbe omit_overwritten_state(PathProbe directory) {
  if (!directory.contains(kChecksumsFileName) ||
      (!directory.contains("scheduler.pt") && !directory.contains("random_states_0.pkl"))) {
    return directory;
  }
  const FileChecksums checksums(directory);
  const auto is_unlisted = [&](const std::string& name) {
    return directory.contains(name) && !checksums.contains(name);
  };
  const bool is_overwritten = checksums.contains(std::string(kTrainerStateName))
                                  ? is_unlisted("scheduler.pt") && (is_unlisted("rng_state.pth") ||
                                                                    is_unlisted("rng_state_0.pth"))
                                  : is_unlisted("random_states_0.pkl");
  if (is_overwritten) {
    std::erase(directory.names, kChecksumsFileName);
    std::erase(directory.names, kNativeStateName);
  }
  return directory;
}

class TrainingDirectorySource final : public ComposedSource {
 public:
  explicit TrainingDirectorySource(const PathProbe& directory)
      : ComposedSource(directory.path, identify_writer(directory)),
        directory_(omit_overwritten_state(directory)),
        checksums_(directory_) {
    add_native_state();
    add_deepspeed_state();
    for (const std::string& name : directory_.names) {
      if (name.starts_with(kEntryFiles[0].stem)) add_file(name);
    }
    add_weights();
    add_rng_states();
    for (const std::string& name : directory_.names) add_file(name);
    check_file_set();
    if (entries_.children.empty()) {
      throw_error(
          ErrorCode::kNotFound,
          "there is no checkpoint at {}: it has no file {}. Give the path of one tag's directory.",
          quote_string(directory_.path.native()), quote_string(kDeepSpeedTagFileName));
    }
    finish(sort_entries(), rank_count_);
  }

  std::vector<Error> verify(const ProgressCallback& on_progress) override {
    std::vector<Error> errors = incomplete_errors_;
    const auto collect_corruption = [&](const auto& check) {
      try {
        check();
      } catch (const Error& error) {
        if (error.code() != ErrorCode::kDamaged) throw;
        const auto has_same_message = [&](const Error& other) {
          return std::string_view(other.what()) == error.what();
        };
        if (std::ranges::none_of(errors, has_same_message)) errors.push_back(error);
      }
    };
    for (const Node& entry : tree().children) collect_corruption([&] { check_entry(entry); });
    for (const std::string& name : checksums_.list_files()) {
      collect_corruption([&] { checksums_.check_file(name, on_progress); });
    }
    for (const std::string& name : auxiliary_files_) {
      if (checksums_.contains(name)) continue;
      collect_corruption([&] { check_auxiliary_file(probe_file(name), on_progress); });
    }
    errors.append_range(ComposedSource::verify(on_progress));
    return errors;
  }

  [[nodiscard]] bool has_checksums() const override {
    if (directory_.contains(kChecksumsFileName)) return true;
    return !has_unchecked_weights_ && ComposedSource::has_checksums();
  }

 private:
  [[nodiscard]] PathProbe probe_file(const std::string& name) const {
    return {directory_.storage, directory_.path / name};
  }

  [[nodiscard]] bool has_entry(std::string_view key) const { return entries_.find(key) != nullptr; }

  [[nodiscard]] Error make_missing_file_error(std::string_view name) const {
    return {ErrorCode::kDamaged,
            fmt::format("{} is missing. The save was interrupted, or the directory was not copied "
                        "completely.",
                        quote_string((directory_.path / name).native()))};
  }

  // Calls `read_entries`. If the files are corrupt or unsupported, each of `keys` that it did not
  // add becomes a failed entry.
  void read_or_defer_error(std::initializer_list<std::string_view> keys, const auto& read_entries) {
    try {
      read_entries();
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kDamaged && error.code() != ErrorCode::kInvalid) throw;
      for (const std::string_view key : keys) {
        if (!has_entry(key)) entries_.add(Node::string(key), make_failed_entry(error));
      }
    }
  }

  Node import_source(std::unique_ptr<Source> source, std::function<void()> check = {}) {
    const PartId part = add_part(std::move(source), std::move(check));
    return import_node(part, get_part(part).tree());
  }

  Node import_file(const std::string& name) {
    checksums_.check_file(name);
    const PathProbe probe = probe_file(name);
    if (probe.type == FileType::kMissing) throw make_missing_file_error(name);
    const Format* format = detect_format(probe);
    if (format == nullptr && probe.file) throw_unknown_file(probe);
    if (format == nullptr || (!probe.file && format->name != "dcp")) {
      throw make_missing_file_error(name + "/.metadata");
    }
    return import_source(format->open(probe));
  }

  // The native checkpoint that libckpt's Trainer and Accelerator write.
  void add_native_state() {
    const std::string name(kNativeStateName);
    if (!checksums_.has_training_state() && !directory_.contains(name)) return;
    handled_names_.insert(name);
    read_or_defer_error(
        {training_key::kOptimizer, training_key::kScheduler, training_key::kRng}, [&] {
          if (!directory_.contains(kChecksumsFileName))
            throw make_missing_file_error(kChecksumsFileName);
          if (probe_file(name).names.empty()) throw make_missing_file_error(name);
          std::unique_ptr<Source> state = open_native(directory_.path / name, directory_.storage);
          rank_count_ = state->info().ranks;
          if (const Node tree = import_source(std::move(state)); tree.kind == Kind::kDict)
            entries_ = tree;
        });
  }

  void add_deepspeed_state() {
    const bool is_tag_directory = std::ranges::any_of(directory_.names, is_deepspeed_file_name);
    std::string tag = is_tag_directory ? "" : read_latest_tag(directory_);
    // Trainer's and Accelerate's tags are known without the file "latest".
    for (const std::string& name : directory_.names) {
      const bool is_known_tag = parse_numbered_name(name, "global_step") || name == "pytorch_model";
      if (tag.empty() && is_known_tag && info().format != training_format::kDeepSpeed) tag = name;
    }
    if (tag.empty() && !is_tag_directory) return;
    handled_names_.insert(tag);
    const auto read_state = [&] {
      const PathProbe tag_directory = is_tag_directory ? directory_ : probe_file(tag);
      if (tag_directory.type != FileType::kDirectory) throw make_missing_file_error(tag);
      const DeepSpeedState state = read_deepspeed(*this, tag_directory);
      entries_.children.append_range(state.entries.children);
      rank_count_ = state.rank_count;
    };
    has_deepspeed_state_ = true;
    if (!model_directory_format().detect(directory_)) return read_state();
    read_or_defer_error({training_key::kModel, training_key::kOptimizer}, read_state);
  }

  // Whether `weights` has ZeRO-3's empty tensor for a parameter that `model` has in full.
  [[nodiscard]] bool has_empty_parameters(const Node& weights, const Node& model) const {
    for (size_t i = 0; weights.kind == Kind::kDict && i < weights.children.size(); i += 2) {
      const Node& stored = weights.children[i + 1];
      if (stored.kind != Kind::kTensor || tensor(stored.number).bytes() > 0) continue;
      const Node* full = model.find(weights.children[i]);
      if (full == nullptr || (full->kind == Kind::kTensor && tensor(full->number).bytes() > 0))
        return true;
    }
    return false;
  }

  // The weights that from_pretrained() reads.
  void add_weights() {
    const Format format = model_directory_format();
    const bool has_model = has_entry(training_key::kModel);
    if (!format.detect(directory_) || (has_model && !has_standard_model_file(directory_))) return;
    const std::string_view key = has_model ? training_key::kSavedModel : training_key::kModel;
    read_or_defer_error({key}, [&] {
      const std::vector<std::string> names = format.members(directory_);
      handled_names_.insert_range(names);
      std::unique_ptr<Source> source = format.open(directory_);
      has_unchecked_weights_ = !has_model && !source->has_checksums();
      Node weights = import_source(std::move(source), [this, names] {
        for (const std::string& name : names) checksums_.check_file(name);
      });
      if (has_deepspeed_state_ &&
          has_empty_parameters(weights, *entries_.find(training_key::kModel)))
        return;
      entries_.add(Node::string(key), std::move(weights));
    });
  }

  void add_rng_states() {
    const bool is_accelerate = std::ranges::any_of(directory_.names, is_accelerate_rng_name);
    const std::string_view prefix = is_accelerate ? "random_states_" : "rng_state_";
    const std::string_view suffix = is_accelerate ? ".pkl" : ".pth";
    int file_count = 0;
    for (const std::string& name : directory_.names) {
      const std::optional<int> rank = parse_numbered_name(name, prefix, suffix);
      if (!rank || has_entry(training_key::kRng)) continue;
      // Trainer numbers the files only if there are several ranks.
      file_count = std::max({file_count, *rank + 1, rank_count_, is_accelerate ? 1 : 2});
      handled_names_.insert(name);
    }
    const bool is_numbered = file_count > 0;
    if (!is_numbered) {
      if (!directory_.contains("rng_state.pth") || has_entry(training_key::kRng)) return;
      handled_names_.insert("rng_state.pth");
      file_count = 1;
    }
    rank_count_ = std::max(rank_count_, file_count);
    read_or_defer_error({training_key::kRng}, [&] {
      Node states{Kind::kByRank};
      std::optional<Node> step;  // Accelerate's count of gradient accumulation steps.
      for (int rank = 0; rank < file_count; ++rank) {
        Node state = import_file(is_numbered ? fmt::format("{}{}{}", prefix, rank, suffix)
                                             : "rng_state.pth");
        for (size_t i = 0; state.kind == Kind::kDict && i < state.children.size(); i += 2) {
          for (const auto& [saved_key, key] : kGeneratorKeys) {
            if (state.children[i].text == saved_key) state.children[i].text = key;
          }
        }
        if (const Node* value = state.find("step"); value != nullptr && !step) step = *value;
        erase_entry(state, Node::string("step"));
        states.children.push_back(Node::object(tag::kRng, std::move(state)));
      }
      entries_.add(Node::string(training_key::kRng), std::move(states));
      if (step) entries_.add(Node::string(has_entry("step") ? "accelerator_step" : "step"), *step);
    });
  }

  // Adds a file or DCP directory as an entry, or else as an auxiliary file.
  void add_file(const std::string& name) {
    if (name.starts_with('.') || is_deepspeed_file_name(name) ||
        !handled_names_.insert(name).second)
      return;
    const PathProbe probe = probe_file(name);
    const std::string stem = Path(name).stem();
    std::string key = stem;
    const EntryFile* entry_file = nullptr;
    for (const EntryFile& candidate : kEntryFiles) {
      const auto number = parse_numbered_name(stem, std::string(candidate.stem) + '_');
      if (stem != candidate.stem && !number) continue;
      entry_file = &candidate;
      key = number > 0 ? fmt::format("{}_{}", candidate.entry, *number)
                       : std::string(candidate.entry);
    }
    const bool is_dcp =
        probe.type == FileType::kDirectory && entry_file != nullptr && !entry_file->dcp_key.empty();
    if (!is_dcp && !probe.file) return;
    if (!is_dcp && name != kTrainerStateName && !has_checkpoint_suffix(name)) {
      return add_auxiliary_file(probe);
    }
    // The files of weights that failed to open are covered by that entry's error.
    const Node* model = entries_.find(training_key::kModel);
    if (model != nullptr && get_entry_error(*model) && name.contains("model")) return;
    if (name.contains("rank") &&
        (name.contains("optimizer") || name.starts_with("pytorch_model_fsdp"))) {
      return read_or_defer_error(
          {name.contains("optimizer") ? training_key::kOptimizer : training_key::kModel}, [&] {
            throw_error(
                ErrorCode::kInvalid,
                "{} holds one rank's local shards, a layout that libckpt does not read. Save with "
                "FULL_STATE_DICT or SHARDED_STATE_DICT.",
                quote_string(probe.path.native()));
          });
    }
    if (has_entry(key)) key = name;
    while (has_entry(key)) key += '_';
    // A file of an unknown name and format, such as another runtime's model, is not training state.
    if (entry_file == nullptr && name != kTrainerStateName && probe.size > 0 &&
        detect_format(probe) == nullptr) {
      return add_auxiliary_file(probe);
    }
    read_or_defer_error({key}, [&] {
      if (name == kTrainerStateName) {
        checksums_.check_file(name);
        count_file(probe.size);
        entries_.add(Node::string(key), read_json_file(probe));
        return;
      }
      Node value = import_file(name);
      if (const Node* inner = is_dcp ? value.find(entry_file->dcp_key) : nullptr)
        value = Node(*inner);
      key_by_parameter_names(value);
      entries_.add(Node::string(key), std::move(value));
    });
  }

  void add_auxiliary_file(const PathProbe& probe) {
    auxiliary_files_.push_back(probe.path.filename());
    count_file(probe.size);
  }

  // Records the files that the writer saves together with the existing ones, but that are absent.
  // Only verify() reports them, because users delete files that they no longer need.
  void check_file_set() {
    if (directory_.contains(kChecksumsFileName) || directory_.contains(kNativeStateName)) return;
    const auto expect_entry = [&](std::string_view key, std::string_view file_name) {
      if (!has_entry(key)) incomplete_errors_.push_back(make_missing_file_error(file_name));
    };
    if (directory_.contains(kTrainerStateName) || directory_.contains("training_args.bin")) {
      expect_entry(training_key::kModel, "model.safetensors");
      expect_entry("trainer_state", kTrainerStateName);
      if (has_entry(training_key::kOptimizer) || has_entry(training_key::kScheduler) ||
          has_entry(training_key::kRng)) {
        expect_entry(training_key::kOptimizer, "optimizer.pt");
        expect_entry(training_key::kScheduler, "scheduler.pt");
        expect_entry(training_key::kRng, "rng_state.pth");
      }
    } else if (directory_.contains("optimizer.bin")) {
      expect_entry(training_key::kRng, "random_states_0.pkl");
    }
  }

  // Returns the entries with "model", "optim", "sched" and "rng" first.
  Node sort_entries() {
    Node sorted = Node::dict();
    for (const std::string_view key : {training_key::kModel, training_key::kOptimizer,
                                       training_key::kScheduler, training_key::kRng}) {
      if (Node* value = entries_.find(key)) sorted.add(Node::string(key), std::move(*value));
      erase_entry(entries_, Node::string(key));
    }
    std::ranges::move(entries_.children, std::back_inserter(sorted.children));
    return sorted;
  }

  PathProbe directory_;
  FileChecksums checksums_;
  Node entries_ = Node::dict();
  int rank_count_ = 1;
  bool has_deepspeed_state_ = false;
  bool has_unchecked_weights_ = false;
  std::set<std::string> handled_names_;
  std::vector<std::string> auxiliary_files_;
  std::vector<Error> incomplete_errors_;
};

}  // namespace

Format training_directory_format() {
  const auto open_directory = [](const PathProbe& probe) -> std::unique_ptr<Source> {
    return std::make_unique<TrainingDirectorySource>(probe);
  };
  // Writing weights into the directory replaces only its weights.
  const auto list_weight_files = [](const PathProbe& probe) {
    const Format weights = model_directory_format();
    return weights.detect(probe) ? weights.members(probe) : std::vector<std::string>();
  };
  return {"training directory", {}, detect_training_directory, open_directory, list_weight_files};
}

}  // namespace ckpt
