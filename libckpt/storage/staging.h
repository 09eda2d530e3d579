// The names of temporary files, and the helpers that all storage backends share.
#pragma once

#include <exception>
#include <functional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ckpt/storage/storage.h"

namespace ckpt {

/// The prefix of the names of all temporary files and directories.
inline constexpr std::string_view kHiddenPrefix = ".libckpt-";

/// The staging root of a directory that is written in place.
inline constexpr std::string_view kInnerStagingName = ".libckpt-saving";

/// While the files of a directory are replaced one by one, this file in it lists the old and the
/// new ones. It distinguishes what an interrupted commit left from the user's files.
inline constexpr std::string_view kJournalName = ".libckpt-moving";

/// In a staging root: the old contents of the path, between the two renames that replace them.
inline constexpr std::string_view kDisplacedName = "old";

/// The index file of the native format.
inline constexpr std::string_view kNativeIndexName = "manifest.libckpt";

/// Runs cleanup that a later write repeats, and whose failure must not fail this one or mask its
/// error. Returns whether it succeeded.
bool run_ignoring_errors(const auto& action) noexcept {
  try {
    action();
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

/// Runs `action`, and adds its error to `result`. kBusy is not an error: the files are in use.
void run_cleanup(CleanupResult& result, const std::function<void()>& action);

bool is_uri(const Path& path);

/// Returns `prefix` and a digest of the file name of `target`, so that the result matches no glob
/// pattern that the file name matches.
std::string make_hidden_name(std::string_view prefix, const Path& target);

/// Returns the directory that contains the leases of the writers of `target`: inside it, because it
/// may be a mount point, or next to it.
Path get_staging_root(const Path& target, bool inside);
bool is_outer_staging_name(std::string_view name);

/// Returns the 16 hexadecimal digits of the transaction ID in a part file name, or "" for any other
/// name. Such names are never reused, and need no journal.
std::string_view get_part_transaction_id(std::string_view name);

std::string encode_journal(std::span<const std::string> names);

/// Returns the names in the journal of `directory`, or none if it has no journal.
std::set<std::string> read_journal(Storage& storage, const Path& directory);

/// Whether a transaction or a removal is, or was when its process died, in progress in `directory`.
/// Part files without a manifest then do not indicate corruption.
bool has_uncommitted_files(Storage& storage, const Path& directory);

/// Returns the part files in the journal of `directory` if it has no manifest, followed by the
/// journal unless that lists other existing files.
std::vector<std::string> list_abandoned_parts(Storage& storage, const Path& directory);

/// Returns `target`, or the location of its old contents if a writer has moved them away and has
/// not yet moved the new ones in.
Path resolve_pending_replacement(Storage& storage, const Path& target);

/// Returns the first of `base`, "<base>-2", "<base>-3" and so on that does not exist.
Path make_unique_path(Storage& storage, const std::string& base);

/// Copies a file, or the files directly in a directory with `index_name` last, to the unused path
/// `to`. Returns the names of the copied files of a directory.
std::vector<std::string> copy_checkpoint(Storage& storage, const Path& from, const Path& to,
                                         const std::string& index_name);

/// Storage::move_checkpoint() for storage without directory renames.
void move_checkpoint_by_copy(Storage& storage, const Path& from, const Path& to,
                             const std::string& index_name);

/// Throws kInvalid for the replacement of a file by a directory, or the reverse, on storage that
/// cannot do that atomically.
[[noreturn]] void throw_type_change_unsupported(const Path& path, bool is_directory_output);

/// A private directory under $TMPDIR, created on first use and deleted with this object.
class LocalScratchDirectory {
 public:
  LocalScratchDirectory() = default;
  LocalScratchDirectory(const LocalScratchDirectory&) = delete;
  LocalScratchDirectory& operator=(const LocalScratchDirectory&) = delete;
  ~LocalScratchDirectory();

  const Path& get_path();

 private:
  Path path_;
};

}  // namespace ckpt
