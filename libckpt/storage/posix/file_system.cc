#include "storage/posix/file_system.h"

#include <algorithm>

#include "base/parallel.h"
#include "base/strings.h"
#include "base/throw_error.h"
#include "storage/file_bytes.h"
#include "storage/posix/staging_directory.h"
#include "storage/staging.h"

namespace ckpt {
namespace {

constexpr std::string_view kRemovingPrefix = ".libckpt-removing-";

bool is_native_file(const std::string& name) {
  return name == kNativeIndexName || !get_part_transaction_id(name).empty();
}

bool remove_directory_if_empty(FileSystem& file_system, const Path& directory) {
  if (!file_system.list_directory(directory).empty()) return false;
  file_system.remove(directory);
  return true;
}

// Deletes a checkpoint that was renamed from `original` to `hidden`, and keeps the user's files.
// Returns the directory that holds those, or an empty path.
Path finish_removal(FileSystem& file_system, const Path& hidden, const Path& original) {
  std::vector<std::string> names = file_system.list_directory(hidden);
  const std::set<std::string> journal = read_journal(file_system, hidden);
  const bool has_hidden_entries = std::ranges::any_of(
      names, [](const std::string& name) { return name.starts_with(kHiddenPrefix); });
  std::erase_if(names, [&](const std::string& name) {
    return !is_native_file(name) && !journal.contains(name);
  });
  file_system.remove_entries(hidden, names);
  if (has_hidden_entries) {
    file_system.sync_directory(hidden);  // The journal must outlast the files that it lists.
    for (const auto name : {kInnerStagingName, kJournalName}) {
      file_system.remove_tree(hidden / name);
    }
  }
  if (remove_directory_if_empty(file_system, hidden)) return {};
  Path kept = make_unique_path(file_system, original.native() + ".other-files");
  file_system.rename(hidden, kept);
  return kept;
}

// Removes files of `directory` such that the first removal is durable before the others, and all
// are before that of the journal.
void remove_in_order(FileSystem& file_system, const StagingDirectory& staging,
                     const Path& directory, std::span<const std::string> names) {
  const size_t index_count = std::min<size_t>(1, names.size());
  for (const auto batch : {names.first(index_count), names.subspan(index_count)}) {
    for_each_file(batch, [&](const std::string& name) { staging.discard_file(directory / name); });
    file_system.sync_directory(directory);
  }
}

// Deletes the part files of an interrupted first save or removal of `target`.
void remove_abandoned_parts(FileSystem& file_system, const Path& target) {
  StagingDirectory staging(file_system, target, /*inside=*/false, /*wait=*/false);
  staging.mark_target_incomplete();
  std::vector<std::string> names = list_abandoned_parts(file_system, target);
  if (names.empty()) {
    if (file_system.is_real_directory(target)) remove_directory_if_empty(file_system, target);
    return;
  }
  staging.check_not_revoked();
  const bool removes_journal = std::erase(names, kJournalName) > 0;
  file_system.sync_directory(target);  // The removal of the manifest must be durable first.
  remove_in_order(file_system, staging, target, names);
  if (removes_journal) staging.discard_file(target / kJournalName);
  remove_directory_if_empty(file_system, target);
}

}  // namespace

void for_each_file(std::span<const std::string> names,
                   const std::function<void(const std::string& name)>& action) {
  constexpr size_t kMaxConcurrentCalls = 32;
  if (names.size() <= 2) return static_cast<void>(std::ranges::for_each(names, action));
  parallel_for(names.size(), kMaxConcurrentCalls, {},
               [&](size_t index, size_t /*worker*/) { action(names[index]); });
}

StorageLimits FileSystem::get_limits(const Path& /*path*/) {
  return {.request_bytes = 4 << 20, .alignment = kDirectAlignment};
}

void FileSystem::remove_file(const Path& path) {
  remove(path);
  sync_directory(path.parent_path());
}

Path FileSystem::remove_checkpoint(const Path& directory, const std::vector<std::string>& names) {
  if (!is_writable(directory)) {
    throw_error(ErrorCode::kIo, "cannot delete {}: it is write-protected.",
                quote_string(directory.native()));
  }
  std::optional<StagingDirectory> staging;
  std::vector<std::string> listed = names;
  const auto record_names = [&] {
    staging.emplace(*this, directory, /*inside=*/false, /*wait=*/true);
    sync_directory(directory.parent_path());  // remove_stale_files() looks for the staging root.
    // Another writer may have replaced the checkpoint since the caller listed it.
    const bool has_manifest = std::ranges::contains(names, kNativeIndexName);
    const std::set<std::string> journal = read_journal(*this, directory);
    const std::set<std::string> known(names.begin(), names.end());
    for (const std::string& name : list_directory(directory)) {
      const bool belongs_to_checkpoint =
          journal.contains(name) || (has_manifest && is_native_file(name));
      if (belongs_to_checkpoint && !known.contains(name)) listed.push_back(name);
    }
    write_journal(directory, staging->path() / "journal", listed, {});
  };
  const bool is_native = std::ranges::all_of(names, is_native_file);
  if (!is_native) record_names();
  const Path hidden = make_unique_path(
      *this, directory.parent_path() / make_hidden_name(kRemovingPrefix, directory));
  if (try_rename_directory(directory, hidden)) {
    sync_directory(directory.parent_path());
    return finish_removal(*this, hidden, directory);
  }
  if (is_native) record_names();
  staging->mark_target_incomplete();
  remove_in_order(*this, *staging, directory, listed);
  staging->discard_file(directory / kJournalName);
  return remove_directory_if_empty(*this, directory) ? Path() : directory;
}

void FileSystem::move_checkpoint(const Path& from, const Path& to, const std::string& index_name) {
  if (!is_real_directory(from)) {
    rename(from, to);
  } else if (!try_rename_directory(from, to)) {
    return move_checkpoint_by_copy(*this, from, to, index_name);
  }
  sync_directory(to.parent_path());
  if (from.parent_path() != to.parent_path()) sync_directory(from.parent_path());
}

CleanupResult FileSystem::remove_stale_files(const Path& directory) {
  const std::vector<std::string> names = list_directory(directory);
  CleanupResult result;
  for (const std::string& name : names) {
    if (!name.starts_with(kHiddenPrefix)) continue;
    const Path path = directory / name;
    run_cleanup(result, [&] {
      if (!is_real_directory(path)) return;
      if (name.starts_with(kRemovingPrefix)) {
        sync_directory(directory);  // The rename must be durable before the files are deleted.
        finish_removal(*this, path, directory / "removed");
      } else if (is_outer_staging_name(name) || name == kInnerStagingName) {
        const auto target = std::ranges::find(names, name, [](const std::string& entry) {
          return make_hidden_name(kHiddenPrefix, entry);
        });
        if (target != names.end()) {
          remove_abandoned_parts(*this, directory / *target);
        } else {
          remove_abandoned_staging_root(*this, path);
        }
      }
      if (get_file_type(path) == FileType::kMissing) result.deleted.push_back(path);
    });
  }
  return result;
}

void FileSystem::create_directories(const Path& path) {
  if (get_file_type(path) != FileType::kDirectory) {
    create_directories(path.parent_path());
    create_directory(path, {});
  } else if (!list_directory(path).empty()) {
    return;  // An empty directory may come from a process that died before the sync.
  }
  sync_directory(path.parent_path());
}

void FileSystem::remove_tree(const Path& path) {
  if (is_real_directory(path)) {
    for (const std::string& name : list_directory(path)) remove_tree(path / name);
  }
  remove(path);
}

void FileSystem::remove_entries(const Path& directory, std::span<const std::string> names) {
  for_each_file(names, [&](const std::string& name) { remove(directory / name); });
}

void FileSystem::write_journal(const Path& directory, const Path& temporary,
                               std::span<const std::string> names, FileMode mode) {
  write_and_close(*create_file(temporary, mode), encode_journal(names));
  rename(temporary, directory / kJournalName);
  sync_directory(directory);
}

bool FileSystem::is_real_directory(const Path& path) {
  return get_file_type(path) == FileType::kDirectory && !is_symlink(path);
}

}  // namespace ckpt
