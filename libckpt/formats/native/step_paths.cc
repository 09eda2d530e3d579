#include "formats/native/step_paths.h"

#include <algorithm>
#include <charconv>
#include <mutex>
#include <optional>
#include <utility>

#include "base/per_process.h"
#include "planning/index/manifest.h"

namespace ckpt {
namespace {

constexpr std::string_view kStepPrefix = "step-";

struct StepReadRegistry {
  std::mutex mutex;
  std::map<Path, StepReads> reads_by_directory;
};

std::string format_step_name(int64_t step) {
  return std::string(kStepPrefix) + std::to_string(step);
}

// Accepts only the names that format_step_name() produces.
std::optional<int64_t> parse_step_name(const std::string& name) {
  if (!name.starts_with(kStepPrefix)) return std::nullopt;
  int64_t step = -1;
  std::from_chars(name.data() + kStepPrefix.size(), name.data() + name.size(), step);
  return step >= 0 && name == format_step_name(step) ? std::optional(step) : std::nullopt;
}

}  // namespace

Path get_step_path(const Path& directory, int64_t step) {
  return directory / format_step_name(step);
}

std::vector<int64_t> list_step_entries(Storage& storage, const Path& directory) {
  std::vector<int64_t> steps;
  if (storage.get_file_type(directory) != FileType::kDirectory) return steps;
  for (const std::string& name : storage.list_directory(directory)) {
    if (const std::optional<int64_t> step = parse_step_name(name)) steps.push_back(*step);
  }
  std::ranges::sort(steps);
  return steps;
}

std::vector<int64_t> list_saved_steps(Storage& storage, const Path& directory) {
  std::vector<int64_t> steps = list_step_entries(storage, directory);
  std::erase_if(steps, [&](int64_t step) {
    return storage.get_file_type(get_step_path(directory, step) / kManifestName) ==
           FileType::kMissing;
  });
  return steps;
}

void record_step_read(const Path& path, const std::string& id) {
  const Path named = path.has_filename() ? path : path.parent_path();
  const std::optional<int64_t> step = parse_step_name(named.filename());
  if (!step) return;
  const Path directory = resolve_path(named.has_parent_path() ? named.parent_path() : ".");
  auto& registry = get_process_singleton<StepReadRegistry>();
  const std::lock_guard guard(registry.mutex);
  registry.reads_by_directory[directory][*step] = id;
}

StepReads get_step_reads(const Path& directory) {
  auto& registry = get_process_singleton<StepReadRegistry>();
  const std::lock_guard guard(registry.mutex);
  return registry.reads_by_directory[directory];
}

void set_step_reads(const Path& directory, StepReads reads) {
  auto& registry = get_process_singleton<StepReadRegistry>();
  const std::lock_guard guard(registry.mutex);
  registry.reads_by_directory[directory] = std::move(reads);
}

}  // namespace ckpt
