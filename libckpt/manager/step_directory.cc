#include "manager/step_directory.h"

#include <algorithm>
#include <ranges>

#include "base/strings.h"
#include "base/throw_error.h"
#include "checkpoint/nan_scan.h"
#include "formats/format.h"
#include "formats/native/manifest_file.h"
#include "formats/native/native_source.h"
#include "formats/native/step_paths.h"
#include "storage/staging.h"

namespace ckpt {

void StepDirectory::validate_path() const {
  const FileType type = storage_.get_file_type(path_);
  if (type == FileType::kMissing) {
    for (Path path = path_; storage_.get_file_type(path) == FileType::kMissing;
         path = path.parent_path()) {
      if (!std::filesystem::is_symlink(path)) continue;
      throw_error(
          ErrorCode::kNotFound,
          "{} is a symbolic link to {}, which does not exist. Mount or create that directory.",
          quote_string(path.native()), quote_string(std::filesystem::read_symlink(path).native()));
    }
    return;
  }
  if (type == FileType::kDirectory &&
      storage_.get_file_type(path_ / kManifestName) == FileType::kMissing) {
    return;
  }
  throw_error(
      ErrorCode::kInvalid,
      "{} is {}, but a Manager needs a directory with one checkpoint per step. Pass another path; "
      "to resume from this one, call restore(state, path) first.",
      quote_string(path_.native()),
      type == FileType::kDirectory ? "a single checkpoint" : "a file");
}

StepDirectory::EntryKind StepDirectory::classify_entry(int64_t step) const {
  const Path path = get_step_path(path_, step);
  if (storage_.get_file_type(path) == FileType::kMissing ||
      storage_.get_file_type(path / kManifestName) != FileType::kMissing) {
    return EntryKind::kCheckpoint;
  }
  const PathProbe probe(storage_, path);
  if (probe.type == FileType::kDirectory && has_uncommitted_files(storage_, path) &&
      detect_format(probe) == nullptr) {
    return EntryKind::kUserFiles;  // An interrupted save or removal, not corruption.
  }
  if (probe.type == FileType::kDirectory &&
      (probe.names.empty() || std::ranges::any_of(probe.names, is_part_name))) {
    return EntryKind::kMissingManifest;
  }
  if (detect_format(probe) != nullptr) return EntryKind::kCheckpoint;
  try {
    if (probe.file) throw_unknown_file(probe);
  } catch (const Error& error) {  // An empty or truncated file is a corrupt checkpoint.
    if (error.code() == ErrorCode::kDamaged) return EntryKind::kCheckpoint;
  }
  return EntryKind::kUserFiles;
}

bool StepDirectory::is_foreign_checkpoint(int64_t step) const {
  const Path path = get_step_path(path_, step);
  return storage_.get_file_type(path) != FileType::kMissing &&
         storage_.get_file_type(path / kManifestName) == FileType::kMissing &&
         classify_entry(step) == EntryKind::kCheckpoint;
}

void StepDirectory::reject_symlink(int64_t step) const {
  const Path path = get_step_path(path_, step);
  if (!std::filesystem::is_symlink(path)) return;
  throw_error(
      ErrorCode::kInvalid,
      "cannot save step {}: {} is a symbolic link to {}, which the save would replace. Save "
      "a later step, or remove the link.",
      step, quote_string(path.native()),
      quote_string(std::filesystem::read_symlink(path).native()));
}

StepMetadata StepDirectory::read_metadata(int64_t step) const {
  std::optional<Manifest> manifest = read_manifest(storage_, get_step_path(path_, step));
  if (!manifest) {
    throw_error(ErrorCode::kNotFound, "{} has no step {}.", quote_string(path_.native()), step);
  }
  return {manifest->id, std::move(manifest->metrics), std::move(manifest->step_info)};
}

std::optional<StepMetadata> StepDirectory::try_read_metadata(int64_t step) const {
  try {
    return read_metadata(step);
  } catch (const Error&) {
    return std::nullopt;
  }
}

// An unreadable manifest is attributed to the last known writer of the step.
bool StepDirectory::is_owned(int64_t step, const std::optional<StepMetadata>& metadata) const {
  const auto ids = owned_ids_.find(step);
  return ids != owned_ids_.end() && (!metadata || ids->second.contains(metadata->id));
}

// The directory may have been deleted and reused by another run since the checkpoint `id` was read.
// A checkpoint of another format has no manifest to compare with.
bool StepDirectory::is_read_current(int64_t step, const std::string& id,
                                    const std::optional<StepMetadata>& current) const {
  return current ? fmt::format("{:016x}", current->id) == id
                 : storage_.get_file_type(get_step_path(path_, step)) != FileType::kMissing;
}

void StepDirectory::adopt_read_steps() {
  const StepReads reads = get_step_reads(path_);
  for (const auto& [read_step, id] : reads | std::views::reverse) {
    if (!processed_reads_.emplace(read_step, id).second) continue;
    const std::optional<StepMetadata> current = try_read_metadata(read_step);
    if (!is_read_current(read_step, id, current)) continue;
    for (const int64_t step : list_saved_steps(storage_, path_)) {
      if (step > read_step) break;
      if (history_.contains(step)) continue;
      std::set<uint64_t>& ids = owned_ids_[step];
      const auto& metadata = history_[step] = step == read_step ? current : try_read_metadata(step);
      if (metadata) ids.insert(metadata->id);
    }
  }
}

bool StepDirectory::check_overwrite(int64_t step) {
  const Path path = get_step_path(path_, step);
  reject_symlink(step);
  if (is_foreign_checkpoint(step)) {
    adopt_read_steps();  // The overwrite invalidates the read, which also covers earlier steps.
    for (const auto& [read_step, id] : get_step_reads(path_)) {
      if (read_step >= step && is_read_current(read_step, id, try_read_metadata(read_step))) {
        return true;
      }
    }
  } else {
    // The save itself rejects a file that is not a checkpoint.
    if (storage_.get_file_type(path) != FileType::kDirectory) return false;
    if (std::ranges::none_of(storage_.list_directory(path), [](const std::string& name) {
          return name == kManifestName || is_part_name(name);
        })) {
      return false;
    }
    if (classify_entry(step) == EntryKind::kUserFiles) return false;
    history_.erase(step);
    adopt_read_steps();
    if (is_owned(step, try_read_metadata(step))) return true;
  }
  throw_error(
      ErrorCode::kInvalid,
      "cannot save step {}: {} already exists, and this Manager did not write it and this process "
      "has not read it. To resume that run, call restore_latest() first. To start a new run, use "
      "another directory.",
      step, quote_string(path.native()));
}

void StepDirectory::record_write(int64_t step, uint64_t id) {
  owned_ids_[step].insert(id);
  history_.erase(step);
}

bool StepDirectory::is_nan_free(int64_t step, const ProgressCallback& on_progress) {
  const auto cached = history_.find(step);
  const std::optional<StepMetadata> metadata =
      cached != history_.end() ? cached->second : try_read_metadata(step);
  if (!metadata) return false;
  if (metadata->info) return metadata->info->nan_parameter.empty();
  if (!is_nan_free_by_id_.contains(metadata->id)) {
    bool result = false;
    try {
      const auto source = open_native(get_step_path(path_, step), storage_);
      result = find_nan_parameter(*source, on_progress).empty();
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kDamaged) throw;
    }
    is_nan_free_by_id_[metadata->id] = result;
  }
  return is_nan_free_by_id_[metadata->id];
}

// Rebuilds `history_`, reading only the manifests that it lacks.
void StepDirectory::load_owned_steps(int64_t newest_step, const RemovalLog& log) {
  adopt_read_steps();
  History history;
  std::vector<std::string> unowned_names;
  for (const int64_t step : list_saved_steps(storage_, path_)) {
    if (step > newest_step) break;  // Another job has written it since this save began.
    std::optional<StepMetadata> metadata;
    if (owned_ids_.contains(step)) {
      const auto cached = history_.find(step);
      metadata =
          cached != history_.end() && cached->second ? cached->second : try_read_metadata(step);
    }
    if (is_owned(step, metadata)) {
      history.emplace(step, std::move(metadata));
    } else if (reported_unowned_steps_.insert(step).second) {
      unowned_names.push_back(get_step_path({}, step));
    }
  }
  history_ = std::move(history);
  if (unowned_names.empty()) return;
  log.warning(fmt::format(
      "retention does not delete {} in {}, which this Manager did not write and this process has "
      "not read. To resume that run, call restore_latest() before the first save.",
      format_names(unowned_names), quote_string(path_.native())));
}

void StepDirectory::remove_step(int64_t step, const RemovalLog& log) {
  const Path path = get_step_path(path_, step);
  if (std::filesystem::is_symlink(path)) return;
  // The cached metadata is stale if another writer has replaced the step.
  history_.erase(step);
  if (!is_owned(step, try_read_metadata(step))) return;
  // A write-protected step is reported once, and then left to the user.
  if (!remove_checkpoint(path, log, storage_)) reported_unowned_steps_.insert(step);
  owned_ids_.erase(step);
}

void StepDirectory::apply_retention(const Retention& retention, int64_t newest_step,
                                    const RemovalLog& log, const ProgressCallback& on_progress) {
  remove_stale_files(path_, log, storage_);
  if (!retention.keep) return;
  load_owned_steps(newest_step, log);
  const auto check_step = [&](int64_t step) { return is_nan_free(step, on_progress); };
  for (const int64_t step : select_steps_to_delete(history_, retention, check_step)) {
    try {
      remove_step(step, log);
    } catch (const Error& error) {
      log.warning(
          fmt::format("cannot delete step {}; the next save retries: {}", step, error.what()));
    }
  }
}

Path StepDirectory::quarantine_step(int64_t step, std::string_view suffix) {
  const Path path = get_step_path(path_, step);
  Path destination = make_unique_path(storage_, fmt::format("{}.{}", path.native(), suffix));
  storage_.move_checkpoint(path, destination, std::string(kManifestName));
  owned_ids_.erase(step);
  history_.erase(step);
  return destination;
}

Path StepDirectory::copy_step(int64_t step, std::string_view suffix) {
  const Path path = get_step_path(path_, step);
  Path destination = make_unique_path(storage_, fmt::format("{}.{}", path.native(), suffix));
  copy_checkpoint(storage_, path, destination, std::string(kManifestName));
  return destination;
}

}  // namespace ckpt
