// TreeTransaction on a mounted file system.
//
// A revoked writer cannot delete a file or change a journal, because both are renames into or out
// of its staging directory. It can only move committed files, as the writer that revoked it does.
#include <algorithm>
#include <ranges>
#include <set>
#include <utility>

#include "base/strings.h"
#include "base/throw_error.h"
#include "storage/posix/staging_directory.h"
#include "storage/staging.h"
#include "storage/tree_transaction.h"

namespace ckpt {
namespace {

// Returns the directories in the relative paths `names`, each before its subdirectories.
std::set<Path> list_parent_directories(std::span<const std::string> names) {
  std::set<Path> parents;
  for (const std::string& name : names) {
    for (Path parent = Path(name).parent_path(); parent.has_filename();
         parent = parent.parent_path()) {
      parents.insert(parent);
    }
  }
  return parents;
}

class FileSystemTree final : public TreeTransaction {
 public:
  FileSystemTree(FileSystem& file_system, const Path& target, bool inside, bool wait)
      : file_system_(file_system),
        target_(target),
        is_inside_(inside),
        staging_(file_system, target, inside, wait),
        pending_(get_pending_directory(target, inside, staging_.id())) {
    // The target may have been a mount point for an earlier writer, as in a container.
    std::vector<Path> interrupted;
    if (!file_system.is_symlink(target)) {
      interrupted = list_pending_directories(file_system, target, /*inside=*/true);
    }
    if (!inside) interrupted.append_range(list_pending_directories(file_system, target, inside));
    staging_.check_not_revoked();  // Otherwise the list may include a later writer's directory.
    for (const Path& pending : interrupted) finish_pending(pending);
    // The new files must not be accessible to users who cannot access the target.
    FileMode mode = file_system_.get_mode(target_);
    if (mode) mode = mode->for_directory();
    file_system_.create_directory(pending_, mode);
  }

  FileSystemTree(const FileSystemTree&) = delete;
  FileSystemTree& operator=(const FileSystemTree&) = delete;

  ~FileSystemTree() override {
    run_ignoring_errors([&] {
      if (!has_entry(pending_ / kJournalName)) remove_pending(pending_);
    });
  }

  [[nodiscard]] Path get_output_path() const override { return pending_ / kTreeOutputName; }

  void commit(std::vector<std::string> old_names, const std::string& index_name) override {
    const std::vector<std::string> new_names = list_tree(get_output_path());
    const std::set<Path> new_directories = list_parent_directories(new_names);
    std::set<std::string> replaced(new_names.begin(), new_names.end());
    for (const std::string& name : new_names) {
      if (!name.ends_with('/') && file_system_.is_real_directory(target_ / name)) {
        throw_type_conflict(target_ / name);
      }
    }
    replaced.insert_range(old_names);
    replaced.insert_range(new_directories);  // A file or a link with the name of a new directory.
    std::vector<std::string> names = list_tree(target_);
    std::erase_if(names, [&](const std::string& name) { return !replaced.contains(name); });
    inherit_modes(new_names, old_names);
    old_names.resize(std::min<size_t>(old_names.size(), 1));
    move_to_front(names, old_names);
    check_writable(old_names);
    check_writable(new_directories);
    commit_journal(index_name, std::move(names));
  }

  void remove_target(const std::vector<std::string>& index_names) override {
    if (file_system_.is_symlink(target_)) return file_system_.remove_file(target_);
    std::vector<std::string> names = list_tree(target_);
    move_to_front(names, index_names);
    check_writable(index_names);
    commit_journal("", std::move(names));
  }

 private:
  [[noreturn]] static void throw_type_conflict(const Path& path) {
    throw_error(ErrorCode::kInvalid, "cannot replace the directory {} with a file. Move it away.",
                quote_string(path.native()));
  }

  bool has_entry(const Path& path) {
    return file_system_.get_file_type(path) != FileType::kMissing;
  }

  // Throws if one of the entries `names` of the target is write-protected. Links are not followed.
  void check_writable(const auto& names) {
    for (const auto& name : names) {
      const Path path = target_ / name;
      if (file_system_.is_symlink(path) || file_system_.is_writable(path)) continue;
      throw_error(ErrorCode::kIo, "cannot change {}: it is write-protected.",
                  quote_string(path.native()));
    }
  }

  // Gives each new file and subdirectory the mode of the one with its name in the target. Any other
  // new file gets the strictest mode of `old_names`.
  void inherit_modes(std::span<const std::string> new_names,
                     std::span<const std::string> old_names) {
    FileMode strictest_mode;
    for (const std::string& name : old_names) {
      const FileMode mode = file_system_.get_mode(target_ / name);
      if (!strictest_mode) strictest_mode = mode;
      if (mode) strictest_mode->bits &= mode->bits;
    }
    for (const std::string& name : new_names) {
      if (name.ends_with('/')) continue;
      FileMode mode = file_system_.get_mode(target_ / name);
      if (!mode) mode = strictest_mode;
      if (mode) file_system_.set_mode(get_output_path() / name, *mode);
    }
    for (const Path& name : list_parent_directories(new_names)) {
      if (!file_system_.is_real_directory(target_ / name)) continue;
      if (const FileMode mode = file_system_.get_mode(target_ / name)) {
        file_system_.set_mode(get_output_path() / name, mode->for_directory());
      }
    }
  }

  // Returns the relative paths of the files and links below `root`, and of its empty
  // subdirectories, which end with a slash.
  std::vector<std::string> list_tree(const Path& root, const std::string& prefix = {}) {
    std::vector<std::string> names;
    if (!has_entry(root)) return names;
    for (const std::string& entry : file_system_.list_directory(root)) {
      if (is_inside_ && root == target_ && entry.starts_with(kHiddenPrefix)) continue;
      if (file_system_.is_real_directory(root / entry)) {
        names.append_range(list_tree(root / entry, prefix + entry + "/"));
      } else {
        names.push_back(prefix + entry);
      }
    }
    if (names.empty() && !prefix.empty()) names.push_back(prefix);
    return names;
  }

  void commit_journal(const std::string& index_name, std::vector<std::string> names) {
    std::set<Path> directories = list_parent_directories(names);
    directories.emplace();
    check_writable(directories);
    names.insert(names.begin(), index_name);
    try {
      file_system_.sync_directory(pending_);
      file_system_.sync_directory(pending_.parent_path());
      file_system_.write_journal(pending_, staging_.path() / "journal", names, {});
      finish_pending(pending_);
    } catch (const Error&) {
      staging_.check_not_revoked();
      throw;
    }
  }

  // Applies the journal of `pending` if it has one, and deletes `pending`. Can be repeated.
  void finish_pending(const Path& pending) {
    if (!has_entry(pending)) return;
    file_system_.sync_directory(pending);  // Its writer may have died before this sync.
    const std::vector<std::string> journal = read_journal_entries(file_system_, pending);
    Path result_path = target_;
    if (!journal.empty()) {
      apply_journal(pending, journal[0], std::span(journal).subspan(1));
      if (has_entry(pending / kDisplacedName)) result_path = move_back(pending / kDisplacedName);
      file_system_.sync_directory(target_.parent_path());
      staging_.discard_file(pending / kJournalName);
    }
    remove_pending(pending);
    if (result_path == target_) return;
    throw_error(ErrorCode::kIo,
                "another program created files at {} while that directory was being replaced, so "
                "the checkpoint and the directory's other files are now in {}. Move them back.",
                quote_string(target_.native()), quote_string(result_path.native()));
  }

  // Renames `hidden` to the target, or to an unused path if another program has created files
  // there. Returns the new path.
  Path move_back(const Path& hidden) {
    // A training script typically creates its output directories at each start.
    const auto merge_empty_directories = [&] {
      const std::vector<std::string> names = list_tree(target_);
      if (!std::ranges::all_of(names, [](const auto& name) { return name.ends_with('/'); })) return;
      const std::set<Path> directories = list_parent_directories(names);
      for (const Path& name : directories) file_system_.create_directory(hidden / name, {});
      for (const Path& name : directories | std::views::reverse)
        file_system_.remove(target_ / name);
      file_system_.remove(target_);
    };
    if (file_system_.is_real_directory(target_)) run_ignoring_errors(merge_empty_directories);
    Path destination = make_unique_path(file_system_, target_);
    file_system_.rename(hidden, destination);
    return destination;
  }

  void remove_pending(const Path& pending) {
    file_system_.remove_tree(pending / kTreeOutputName);
    file_system_.remove(pending);
  }

  // Where directories can be renamed, the target is hidden in `pending` while its files change.
  void apply_journal(const Path& pending, const std::string& index_name,
                     std::span<const std::string> old_names) {
    const Path hidden = pending / kDisplacedName;
    const Path output = pending / kTreeOutputName;
    const bool has_changes = !old_names.empty() || has_entry(output / index_name);
    if (has_changes && pending.parent_path() != target_ && has_entry(target_) &&
        !has_entry(hidden) && file_system_.try_rename_directory(target_, hidden)) {
      file_system_.sync_directory(pending);
    }
    const Path directory = has_entry(hidden) ? hidden : target_;
    if (!old_names.empty() && has_entry(directory)) remove_files(directory, old_names);
    if (index_name.empty()) {
      if (has_entry(directory) && file_system_.list_directory(directory).empty()) {
        file_system_.remove(directory);
        file_system_.sync_directory(directory.parent_path());
      }
    } else if (has_entry(output / index_name)) {
      if (!old_names.empty()) {  // From here on, those names belong to the new files.
        file_system_.write_journal(pending, staging_.path() / "journal", {&index_name, 1}, {});
      }
      if (has_entry(directory) || !file_system_.try_rename_directory(output, directory)) {
        move_files(output, directory, index_name);
      }
    }
    if (has_entry(directory)) file_system_.sync_directory(directory);
  }

  // Also removes the subdirectories that this leaves empty.
  void remove_files(const Path& directory, std::span<const std::string> names) {
    for (const auto batch : {names.first(1), names.subspan(1)}) {
      for_each_file(batch, [&](const std::string& name) {
        if (!name.ends_with('/')) staging_.discard_file(directory / name);
      });
      file_system_.sync_directory(directory);
    }
    const std::set<Path> parents = list_parent_directories(names);
    for (const Path& parent : parents | std::views::reverse) {
      const Path path = directory / parent;
      if (!file_system_.is_real_directory(path)) continue;
      file_system_.sync_directory(path);
      if (file_system_.list_directory(path).empty()) file_system_.remove(path);
    }
    file_system_.sync_directory(directory);
  }

  void move_files(const Path& from, const Path& to, const std::string& index_name) {
    std::vector<std::string> names = list_tree(from);
    std::erase(names, index_name);
    const std::set<Path> parents = list_parent_directories(names);
    if (!has_entry(to)) file_system_.create_directory(target_, {});
    file_system_.sync_directory(to.parent_path());
    for (const Path& parent : parents) {
      file_system_.create_directory(to / parent, file_system_.get_mode(from / parent));
      file_system_.sync_directory((to / parent).parent_path());
    }
    for_each_file(names, [&](const std::string& name) {
      if (!name.ends_with('/')) file_system_.rename(from / name, to / name);
    });
    for (const Path& parent : parents) file_system_.sync_directory(to / parent);
    file_system_.sync_directory(to);
    file_system_.rename(from / index_name, to / index_name);
  }

  FileSystem& file_system_;
  Path target_;
  bool is_inside_;
  StagingDirectory staging_;
  Path pending_;
};

}  // namespace

std::unique_ptr<TreeTransaction> begin_file_system_tree(FileSystem& file_system, const Path& path,
                                                        bool wait) {
  const FileType type = file_system.get_file_type(path);
  if (type != FileType::kMissing && type != FileType::kDirectory) {
    throw_error(ErrorCode::kInvalid,
                "cannot write to {}: it is not a directory. Choose another path, or move it away.",
                quote_string(path.native()));
  }
  const bool inside =
      type == FileType::kDirectory && !file_system.is_symlink(path) &&
      (file_system.is_mount_point(path) || !file_system.is_writable(path.parent_path()));
  return std::make_unique<FileSystemTree>(file_system, path, inside, wait);
}

}  // namespace ckpt
