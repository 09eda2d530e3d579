// The replacement of a directory tree whose files have fixed names, such as a Trainer's
// checkpoint-N. docs/storage.md describes the protocol.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "ckpt/storage/storage.h"

namespace ckpt {

class FileSystem;
class ObjectStorage;

/// Holds the lease of a directory. After a crash and recover_trees(), the directory has all old
/// files or all new ones; until then, it may instead lack its index file or be missing. Destroying
/// an uncommitted transaction leaves the old files. Not thread-safe.
class TreeTransaction {
 public:
  virtual ~TreeTransaction() = default;

  /// The directory below which all ranks write the new files, with ordinary transactions.
  [[nodiscard]] virtual Path get_output_path() const = 0;

  /// Deletes `old_names` from the directory and publishes the output, durably. Other files are
  /// kept. Names are relative paths. `old_names[0]` is deleted first, and `index_name` is published
  /// last. Throws kBusy if another writer revoked the transaction.
  virtual void commit(std::vector<std::string> old_names, const std::string& index_name) = 0;

  /// Instead of commit(): deletes the directory with all contents, the existing `index_names`
  /// first. Follows no symbolic link.
  virtual void remove_target(const std::vector<std::string>& index_names) = 0;
};

/// Completes or discards the interrupted transactions on the resolved `path`. Throws kBusy if a
/// writer is active; for `wait`, see wait_for_revocable_leases().
std::unique_ptr<TreeTransaction> begin_tree_transaction(Storage& storage, const Path& path,
                                                        bool wait = true);

/// Completes or discards the interrupted transactions whose files are in `directory`: call it for a
/// tree and for its parent. Skips trees that are in use.
CleanupResult recover_trees(Storage& storage, const Path& directory);

// The remaining declarations are for the backends.

std::unique_ptr<TreeTransaction> begin_file_system_tree(FileSystem& file_system, const Path& path,
                                                        bool wait);
std::unique_ptr<TreeTransaction> begin_object_tree(ObjectStorage& storage, const Path& path,
                                                   bool wait);

/// A *pending directory* holds the output of a transaction under this name. Its journal commits the
/// transaction, and lists the name of the new index file followed by the files to delete.
inline constexpr std::string_view kTreeOutputName = "new";

/// Returns the pending directory of transaction `id`, `inside` or next to `target`.
Path get_pending_directory(const Path& target, bool inside, uint64_t id);

/// Returns the existing pending directories `inside` or next to `target`.
std::vector<Path> list_pending_directories(Storage& storage, const Path& target, bool inside);

/// Like read_journal(), in the order in which the names were written.
std::vector<std::string> read_journal_entries(Storage& storage, const Path& directory);

/// Moves the entries of `names` that are in `first_names` to the front, in that order.
void move_to_front(std::vector<std::string>& names, const std::vector<std::string>& first_names);

}  // namespace ckpt
