#include "formats/replacement.h"

#include <algorithm>
#include <set>

#include "base/caller.h"
#include "base/strings.h"
#include "base/throw_error.h"
#include "formats/dcp/dcp_index.h"
#include "formats/native/manifest_file.h"
#include "formats/native/step_paths.h"
#include "formats/safetensors/safetensors.h"
#include "storage/staging.h"

namespace ckpt {
namespace {

static_assert(kManifestName == kNativeIndexName);

// A new volume has a lost+found.
bool is_ignored_entry(const std::string& name) {
  return name.starts_with(kHiddenPrefix) || name == "lost+found";
}

// Returns the name of the format of a valid checkpoint file, or "". The first bytes are not enough,
// because a zip or HDF5 file may contain anything.
std::string_view get_valid_file_format(const PathProbe& file) {
  const Format* format = detect_format(file);
  try {
    return format != nullptr && format->open(file) != nullptr ? format->name : "";
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kIo) throw;
    return "";
  }
}

// Returns the safetensors index file of `directory` and its shards, or nothing if it has no index.
std::vector<std::string> list_indexed_files(PathProbe directory) {
  if (!directory.contains(kSafetensorsIndexName)) return {};
  std::erase(directory.names, kSafetensorsFileName);
  std::vector<std::string> names = list_checkpoint_files(directory);
  if (names.empty() || names[0] != kSafetensorsIndexName)
    return {std::string(kSafetensorsIndexName)};
  return names;
}

// Moves the part files that the manifest does not list from `files.checkpoint` to `files.stale`.
void separate_unlisted_parts(const PathProbe& directory, ReplacedFiles& files) {
  std::set<std::string_view> transaction_ids;
  for (const std::string& name : directory.names)
    transaction_ids.insert(get_part_transaction_id(name));
  transaction_ids.erase("");
  // The parts of a single save belong to the manifest, which then need not be read.
  if (transaction_ids.size() <= 1) return;
  std::optional<Manifest> manifest;
  run_ignoring_errors([&] { manifest = read_manifest(directory.storage, directory.path); });
  if (!manifest || !std::ranges::all_of(manifest->parts, [&](const Part& part) {
        return directory.contains(part.name);
      })) {
    return;
  }
  std::erase_if(files.checkpoint, [&](const std::string& name) {
    if (name == kManifestName ||
        std::ranges::binary_search(manifest->parts, name, {}, &Part::name)) {
      return false;
    }
    files.stale.push_back(name);
    return true;
  });
}

class ReplacementRule {
 public:
  Storage& storage;
  Path path;
  std::string format;
  ReplacePolicy policy;
  bool is_directory_output;

  [[nodiscard]] ReplacedFiles find_replaced_files() const {
    PathProbe probe(storage, path);
    if (probe.type == FileType::kDirectory) return find_replaced_entries(probe);
    if (probe.type == FileType::kOther) reject("it is neither a file nor a directory");
    if (probe.type == FileType::kFile) check_file(probe);
    return {};
  }

 private:
  [[noreturn]] void reject(const std::string& reason) const {
    throw_error(ErrorCode::kInvalid,
                "cannot write to {}: {}. Choose another path, or move it away.",
                quote_string(path.native()), reason);
  }

  void check_replacement_allowed() const {
    if (policy != ReplacePolicy::kNothing) return;
    throw_error(
        ErrorCode::kInvalid, "{} exists. Choose another path, or replace it with {}.",
        quote_string(path.native()),
        select_for_caller({.cpp = "the force option", .python = "force=True", .cli = "--force"}));
  }

  void check_writable(const Path& file) const {
    if (policy == ReplacePolicy::kForce || storage.is_writable(file)) return;
    reject(fmt::format("{} is write-protected", quote_string(file.filename().native())));
  }

  void check_file(const PathProbe& file) const {
    check_replacement_allowed();
    check_writable(path);
    // An empty file is what mkstemp() creates for its caller to overwrite.
    if (policy == ReplacePolicy::kForce || file.size == 0) return;
    const std::string_view found = get_valid_file_format(file);
    if (found.empty()) reject("it is a file, not a checkpoint");
    if (found != "torch" && found != format) {
      reject(fmt::format("it is a file in the {} format, not a checkpoint in the {} format", found,
                         format));
    }
  }

  [[nodiscard]] ReplacedFiles find_replaced_entries(PathProbe& directory) const {
    ReplacedFiles files{.stale = extract_uncommitted_files(directory)};
    const std::vector<std::string> current = list_checkpoint_files(directory);
    const Format* found = current.empty() ? nullptr : detect_format(directory);
    const bool is_native =
        directory.contains(kManifestName) || std::ranges::any_of(current, is_part_name);
    if (is_native || (found != nullptr && found->name == "dcp")) {
      files.checkpoint = current;
      if (directory.contains(kManifestName)) separate_unlisted_parts(directory, files);
    } else if (format == "safetensors") {
      files.checkpoint = list_indexed_files(directory);
      // Loaders prefer the single file to an index, so it is the first to be deleted.
      if (policy == ReplacePolicy::kModelWeights && directory.contains(kSafetensorsFileName)) {
        files.checkpoint.emplace(files.checkpoint.begin(), kSafetensorsFileName);
      }
    }

    std::set<std::string> checkpoint_names(files.checkpoint.begin(), files.checkpoint.end());
    checkpoint_names.insert(files.stale.begin(), files.stale.end());
    const std::set<std::string> journal =
        directory.contains(kJournalName) ? read_journal(storage, path) : std::set<std::string>();
    std::vector<std::string> other_names;
    bool has_output_file = false;
    for (const std::string& name : directory.names) {
      if (checkpoint_names.contains(name) || is_ignored_entry(name)) continue;
      if ((journal.contains(name) || is_part_name(name)) && !std::ranges::contains(current, name)) {
        files.stale.push_back(name);
      } else if (format == "safetensors" && name == kSafetensorsFileName) {
        has_output_file = true;  // It is overwritten by a single file, and kept next to shards.
      } else {
        other_names.push_back(name);
      }
    }

    if (!other_names.empty() && !directory.contains(kManifestName) &&
        !list_saved_steps(storage, path).empty()) {
      reject("it is a Manager's directory, which resolves to its latest step");
    }
    if (!files.checkpoint.empty() || !other_names.empty() || has_output_file) {
      check_replacement_allowed();
    }
    if (!files.checkpoint.empty()) check_writable(path / files.checkpoint[0]);
    if (has_output_file) check_writable(path / kSafetensorsFileName);
    if (directory.contains("lost+found") && !is_directory_output)
      other_names.emplace_back("lost+found");
    if (other_names.empty()) return files;
    const bool allows_other_files =
        policy == ReplacePolicy::kCheckpointAmongOtherFiles ||
        (policy == ReplacePolicy::kModelWeights && directory.contains("config.json")) ||
        (format == kNativeFormat ? is_native : policy == ReplacePolicy::kForce);
    if (!allows_other_files) {
      reject(fmt::format("it contains {}, not a checkpoint that this write may replace",
                         format_names(other_names)));
    }
    if (!is_directory_output) {
      throw_error(
          ErrorCode::kInvalid,
          "cannot replace the directory {} with a file: it contains {}. Give the path of a file "
          "inside it.",
          quote_string(path.native()), format_names(other_names));
    }
    return files;
  }
};

}  // namespace

std::unique_ptr<WriteTransaction> begin_output(Storage& storage, const Path& path,
                                               std::string_view format, ReplacePolicy policy,
                                               bool is_sharded) {
  const Path resolved = resolve_path(path);
  bool is_directory = format == kNativeFormat || format == "dcp";
  if (format == "safetensors") {
    const Path current = resolve_pending_replacement(storage, resolved);
    is_directory = is_sharded || storage.get_file_type(current) == FileType::kDirectory;
  }
  const ReplacementRule rule{storage, resolved, std::string(format), policy, is_directory};
  return storage.begin_transaction(resolved,
                                   {is_directory, [rule] { return rule.find_replaced_files(); }});
}

std::vector<std::string> list_checkpoint_files(const PathProbe& directory) {
  std::vector<std::string> names;
  const Format* format = detect_format(directory);
  try {
    if (format != nullptr && format->members != nullptr) names = format->members(directory);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kIo) throw;
  }
  std::erase_if(names, [&](const std::string& name) { return !directory.contains(name); });
  if (names.empty()) std::ranges::copy_if(directory.names, std::back_inserter(names), is_part_name);
  return names;
}

std::vector<std::string> extract_uncommitted_files(PathProbe& directory) {
  if ((!directory.contains(kJournalName) && !directory.contains(kInnerStagingName)) ||
      directory.contains(kManifestName) || directory.contains(torch_format::kDcpIndexName) ||
      has_standard_model_file(directory)) {
    return {};
  }
  const std::set<std::string> journal = read_journal(directory.storage, directory.path);
  std::vector<std::string> uncommitted;
  std::erase_if(directory.names, [&](const std::string& name) {
    if (!journal.contains(name) && !is_part_name(name)) return false;
    uncommitted.push_back(name);
    return true;
  });
  return uncommitted;
}

std::string find_competing_checkpoint(Storage& storage, const Path& directory) {
  PathProbe probe(storage, directory);
  // A single file would have replaced the index, so an index must be the output.
  std::vector<std::string> output_names = list_indexed_files(probe);
  if (output_names.empty()) output_names.emplace_back(kSafetensorsFileName);
  std::erase_if(probe.names,
                [&](const auto& name) { return std::ranges::contains(output_names, name); });
  const std::vector<std::string> names = list_checkpoint_files(probe);
  return names.empty() ? "" : names[0];
}

std::vector<std::string> format_deletions(Storage& storage, const std::vector<Path>& deleted) {
  std::vector<std::string> messages;
  for (const Path& path : deleted) {
    const bool exists = !is_part_name(path.filename().native()) &&
                        storage.get_file_type(path) != FileType::kMissing;
    messages.push_back(
        fmt::format("{} {}.", exists ? "replaced" : "deleted", quote_string(path.native())));
  }
  return messages;
}

}  // namespace ckpt
