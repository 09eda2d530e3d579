#pragma once

#include <map>
#include <set>
#include <string_view>
#include <utility>

#include "manager/remove.h"
#include "manager/retention.h"

namespace ckpt {

/// The storage operations of a Manager, and the rule for what it may overwrite and delete.
///
/// A Manager *owns* the steps that it wrote, and each step that its process read together with all
/// earlier steps. Ownership is tied to the id in the manifest, so it ends when another writer
/// replaces the step.
///
/// Const methods are thread-safe. The others are called only on rank 0, by one thread at a time.
class StepDirectory {
 public:
  enum class EntryKind {
    kCheckpoint,       ///< Of any format, and possibly corrupt. Also an entry that does not exist.
    kMissingManifest,  ///< A directory that is empty or contains part files.
    kUserFiles,        ///< A file or directory that is not a checkpoint.
  };

  StepDirectory(Storage& storage, Path path) : storage_(storage), path_(std::move(path)) {}

  [[nodiscard]] Storage& storage() const { return storage_; }
  [[nodiscard]] const Path& path() const { return path_; }

  /// Throws if path() is a file or a single checkpoint, or leads through a dangling symbolic link.
  void validate_path() const;

  [[nodiscard]] EntryKind classify_entry(int64_t step) const;

  /// Returns true if `step` exists as a checkpoint of another format, such as a torch file.
  [[nodiscard]] bool is_foreign_checkpoint(int64_t step) const;

  /// Throws kInvalid if `step` is a symbolic link, because a save would replace the link's target.
  void reject_symlink(int64_t step) const;

  /// Throws if the step has no readable manifest.
  [[nodiscard]] StepMetadata read_metadata(int64_t step) const;

  /// Throws kInvalid if saving `step` would overwrite a checkpoint that is not owned. Returns
  /// whether it would overwrite an owned one.
  bool check_overwrite(int64_t step);

  /// Marks the checkpoint `id` as owned. Called before it is committed as `step`.
  void record_write(int64_t step, uint64_t id);

  /// Returns false if a parameter of the step contains NaN, or the step is corrupt. Reads the
  /// parameters, once, only if the manifest has no `step_info`.
  bool is_nan_free(int64_t step, const ProgressCallback& on_progress);

  /// Deletes the owned steps up to `newest_step` that `retention` does not keep, and the stale
  /// files of interrupted saves. Logs a warning for a step that cannot be deleted, and continues.
  void apply_retention(const Retention& retention, int64_t newest_step, const RemovalLog& log,
                       const ProgressCallback& on_progress);

  /// Renames a step to "step-N.<suffix>", or to an unused variant of that. Returns the new path.
  Path quarantine_step(int64_t step, std::string_view suffix);

  /// Like quarantine_step(), but the step stays in place. Uses hard links where possible.
  Path copy_step(int64_t step, std::string_view suffix);

 private:
  [[nodiscard]] bool is_read_current(int64_t step, const std::string& id,
                                     const std::optional<StepMetadata>& current) const;
  [[nodiscard]] std::optional<StepMetadata> try_read_metadata(int64_t step) const;
  [[nodiscard]] bool is_owned(int64_t step, const std::optional<StepMetadata>& metadata) const;
  void adopt_read_steps();
  void load_owned_steps(int64_t newest_step, const RemovalLog& log);
  void remove_step(int64_t step, const RemovalLog& log);

  Storage& storage_;
  const Path path_;
  std::map<int64_t, std::set<uint64_t>> owned_ids_;  // By step.
  std::set<std::pair<int64_t, std::string>> processed_reads_;
  History history_;  // A cache of the owned steps.
  std::map<uint64_t, bool> is_nan_free_by_id_;
  std::set<int64_t> reported_unowned_steps_;
};

}  // namespace ckpt
