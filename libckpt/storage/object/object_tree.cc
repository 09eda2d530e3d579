// TreeTransaction on object storage. A tree that replaces files is uploaded to its pending
// directory and then copied on the server. Any other is uploaded under its final names.
#include <algorithm>
#include <utility>

#include "base/parallel.h"
#include "storage/object/object_lease.h"
#include "storage/staging.h"
#include "storage/tree_transaction.h"

namespace ckpt {
namespace {

// In the output of a removal, this empty object takes the role of the index file.
constexpr std::string_view kRemovalMarkerName = ".libckpt-removal";

// Unlike Path's operator/, this keeps `directory` if a listed `name` starts with a slash.
std::string make_key(const Path& directory, std::string_view name) {
  return get_object_key(directory) + "/" + std::string(name);
}

class ObjectTree final : public TreeTransaction {
 public:
  ObjectTree(ObjectStorage& storage, const Path& target, bool wait)
      : storage_(storage),
        target_(target),
        lease_(storage, target, /*inside=*/true, wait),
        pending_(get_pending_directory(target, /*inside=*/true, lease_.id())) {
    for (const Path& pending : list_pending_directories(storage, target, /*inside=*/true)) {
      finish_pending(pending);
    }
    output_ = list_target_files().empty() ? target_ : pending_ / kTreeOutputName;
  }

  ObjectTree(const ObjectTree&) = delete;
  ObjectTree& operator=(const ObjectTree&) = delete;

  ~ObjectTree() override {
    run_ignoring_errors([&] {
      if (!is_committing_) remove_objects_below(pending_);
    });
  }

  [[nodiscard]] Path get_output_path() const override { return output_; }

  void commit(std::vector<std::string> old_names, const std::string& index_name) override {
    if (output_ == target_) return lease_.renew();
    for (const std::string& name : list_target_files()) {
      // An interrupted upload under the final names leaves the leases of its files.
      const bool is_lease = is_outer_staging_name(Path(name).parent_path().filename().native());
      if (is_lease) old_names.push_back(name);
    }
    commit_journal(index_name, std::move(old_names));
  }

  void remove_target(const std::vector<std::string>& index_names) override {
    std::vector<std::string> names = list_target_files();
    move_to_front(names, index_names);
    storage_.store().put_object(make_key(pending_ / kTreeOutputName, kRemovalMarkerName), {}, {});
    commit_journal("", std::move(names));
  }

 private:
  std::vector<std::string> list_tree(const Path& root) {
    const std::string prefix = make_key(root, "");
    std::vector<std::string> names = storage_.store().list_objects(prefix, /*recursive=*/true).keys;
    for (std::string& name : names) name.erase(0, prefix.size());
    return names;
  }

  void remove_objects_below(const Path& root) {
    ObjectStore& store = storage_.store();
    const std::vector<std::string> keys =
        store.list_objects(make_key(root, ""), /*recursive=*/true).keys;
    if (!keys.empty()) store.delete_objects(keys);
  }

  std::vector<std::string> list_target_files() {
    std::vector<std::string> names = list_tree(target_);
    const std::string lease_prefix = std::string(kInnerStagingName) + "/";
    std::erase_if(names, [&](const std::string& name) { return name.starts_with(lease_prefix); });
    return names;
  }

  void commit_journal(const std::string& index_name, std::vector<std::string> names) {
    names.insert(names.begin(), index_name);
    lease_.renew();
    is_committing_ = true;
    storage_.write_journal(pending_, names);
    finish_pending(pending_);
    lease_.renew();  // The writer that revokes a lease may have deleted the output.
  }

  // Applies the journal of `pending` if it has one, and deletes `pending`. Can be repeated, because
  // the output is deleted only after the journal.
  void finish_pending(const Path& pending) {
    const std::vector<std::string> journal = read_journal_entries(storage_, pending);
    const Path output = pending / kTreeOutputName;
    std::vector<std::string> new_names = list_tree(output);
    lease_.renew();
    // A revoked writer may have written its journal after its output was deleted.
    if (!journal.empty() &&
        std::erase(new_names, journal[0].empty() ? std::string(kRemovalMarkerName) : journal[0]) >
            0) {
      if (journal.size() > 1) remove_old_files(std::span(journal).subspan(1), output, new_names);
      // A revoked writer's copies fail, because the writer that revokes it deletes their sources.
      constexpr size_t kConcurrentCopyCount = 8;
      parallel_for(new_names.size(), kConcurrentCopyCount, {}, [&](size_t index, size_t) {
        copy_file(output / new_names[index], target_ / new_names[index]);
      });
      if (!journal[0].empty()) copy_file(output / journal[0], target_ / journal[0]);
    }
    storage_.remove_file(pending / kJournalName);
    remove_objects_below(pending);
  }

  // Deletes `names` from the target, `names[0]` first. The deletions are conditional, so that they
  // fail if this writer stalls beyond its lease and another one replaces the files.
  void remove_old_files(std::span<const std::string> names, const Path& output,
                        const std::vector<std::string>& new_names) {
    ObjectStore& store = storage_.store();
    const auto read_etag = [&](const Path& directory, size_t index) {
      return store.head_object(make_key(directory, names[index])).value_or(ObjectInfo()).etag;
    };
    const size_t concurrency = store.get_limits().concurrency;
    std::vector<std::string> etags(names.size());  // Empty for the files that are not deleted.
    parallel_for(names.size(), concurrency, {}, [&](size_t index, size_t /*worker*/) {
      etags[index] = read_etag(target_, index);
      // An ETag is a digest, so it cannot distinguish an unchanged file from its replacement.
      if (index > 0 && std::ranges::contains(new_names, names[index]) &&
          read_etag(output, index) == etags[index]) {
        etags[index].clear();
      }
    });
    lease_.renew();  // Confirms that no other writer had begun when `etags` were read.
    const auto remove_version = [&](size_t index) {
      if (etags[index].empty()) return;
      store.delete_object_if_unchanged(make_key(target_, names[index]), etags[index]);
    };
    remove_version(0);
    lease_.renew();
    parallel_for(names.size() - 1, concurrency, {},
                 [&](size_t index, size_t /*worker*/) { remove_version(index + 1); });
  }

  void copy_file(const Path& from, const Path& to) {
    if (storage_.store().copy_object(get_object_key(from), get_object_key(to))) return;
    copy_checkpoint(storage_, from, to, /*index_name=*/"");
  }

  ObjectStorage& storage_;
  Path target_;
  ObjectLease lease_;
  Path pending_;
  Path output_;
  bool is_committing_ = false;
};

}  // namespace

std::unique_ptr<TreeTransaction> begin_object_tree(ObjectStorage& storage, const Path& path,
                                                   bool wait) {
  if (storage.get_file_type(path) == FileType::kFile) {
    throw_type_change_unsupported(path, /*is_directory_output=*/true);
  }
  return std::make_unique<ObjectTree>(storage, path, wait);
}

}  // namespace ckpt
