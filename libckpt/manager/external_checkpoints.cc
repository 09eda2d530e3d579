#include "manager/external_checkpoints.h"

#include <algorithm>
#include <array>
#include <optional>
#include <vector>

#include "base/strings.h"
#include "base/throw_error.h"
#include "planning/index/manifest.h"

namespace ckpt {
namespace {

// Reaches "lightning_logs/version_0/checkpoints/last.ckpt".
constexpr int kMaxSearchDepth = 4;
// Bounds the search of one top-level entry, which may be a data set.
constexpr int kMaxSearchedEntryCount = 256;

bool contains_any(std::string_view name, std::initializer_list<std::string_view> substrings) {
  return std::ranges::any_of(substrings,
                             [&](std::string_view text) { return name.contains(text); });
}

bool is_tensor_file_name(std::string_view name) {
  constexpr std::array kSuffixes{".ckpt", ".pt",      ".pth",  ".safetensors", ".distcp",
                                 ".bin",  ".h5",      ".hdf5", ".pkl",         ".keras",
                                 ".npz",  ".msgpack", ".nemo", ".torch",       ".pt2"};
  return contains_any(name, {".ckpt.", ".ckpt-", ".pt.", ".pth.", "checkpoint.tar"}) ||
         std::ranges::any_of(kSuffixes, [&](const char* suffix) { return name.ends_with(suffix); });
}

bool is_digit(char character) { return character >= '0' && character <= '9'; }

// "checkpoint-500", "ckpt_500", "checkpoint500".
bool is_numbered_checkpoint_name(std::string_view name) {
  return (name.starts_with("checkpoint") || name.starts_with("ckpt")) && is_digit(name.back());
}

bool is_training_name(std::string_view name) {
  return is_digit(name.front()) ||
         contains_any(name, {"ckpt", "checkpoint", "snapshot", "step", "epoch", "iter", "last",
                             "latest", "best", "final", "model", "weights", "state", "distcp"});
}

// Returns the relative path of the first tensor file or checkpoint at or below `relative_path`.
std::optional<Path> find_tensor_file(Storage& storage, const Path& directory,
                                     const Path& relative_path, int depth, int& remaining_count) {
  const std::string name = to_lower_case(relative_path.filename().native());
  if (name.starts_with('.') || name.contains(".other-files")) return std::nullopt;
  if (is_tensor_file_name(name) || is_numbered_checkpoint_name(name)) return relative_path;
  if (depth == kMaxSearchDepth || --remaining_count < 0) return std::nullopt;
  std::vector<std::string> names;
  try {
    if (storage.get_file_type(directory / relative_path) != FileType::kDirectory)
      return std::nullopt;
    names = storage.list_directory(directory / relative_path);
  } catch (const Error& error) {  // An unreadable directory, such as lost+found.
    if (error.code() != ErrorCode::kIo) throw;
  }
  if (std::ranges::contains(names, kManifestName)) return relative_path;
  std::ranges::sort(names);
  for (const std::string& child : names) {
    std::optional<Path> path =
        find_tensor_file(storage, directory, relative_path / child, depth + 1, remaining_count);
    if (path) return path;
  }
  return std::nullopt;
}

}  // namespace

void reject_external_checkpoints(Storage& storage, const Path& directory,
                                 const std::function<void(const std::string&)>& log_warning) {
  if (storage.get_file_type(directory) != FileType::kDirectory) return;
  std::vector<std::string> names = storage.list_directory(directory);
  std::ranges::sort(names);
  std::vector<std::string> checkpoints;
  std::vector<std::string> tensor_files;
  for (const std::string& name : names) {
    int remaining_count = kMaxSearchedEntryCount;
    const std::optional<Path> path = find_tensor_file(storage, directory, name, 1, remaining_count);
    if (!path) continue;
    if (is_training_name(to_lower_case(name))) {
      checkpoints.push_back(name);
    } else {
      const bool is_checkpoint =
          contains_any(to_lower_case(path->native()), {".ckpt", "checkpoint"});
      (is_checkpoint ? checkpoints : tensor_files).push_back(*path);
    }
  }
  if (!checkpoints.empty()) {
    throw_error(
        ErrorCode::kInvalid,
        "{} has no step-N checkpoints, but contains {}, which restore_latest() does not resume "
        "from. To resume from one, rename it to step-N, where N is its step; or call "
        "restore(state, path) instead while steps() is empty. To start a new run, use another "
        "directory.",
        quote_string(directory.native()), format_names(checkpoints));
  }
  if (tensor_files.empty()) return;
  log_warning(
      fmt::format("{} has no step-N checkpoints, so nothing was restored. It contains {}; to "
                  "resume from one of "
                  "those, pass its path to restore().",
                  quote_string(directory.native()), format_names(tensor_files)));
}

}  // namespace ckpt
