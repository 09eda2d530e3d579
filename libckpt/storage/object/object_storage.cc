#include "storage/object/object_storage.h"

#include <algorithm>
#include <ranges>
#include <set>
#include <utility>

#include "base/parallel.h"
#include "storage/file_bytes.h"
#include "storage/object/object_lease.h"
#include "storage/object/orphaned_uploads.h"
#include "storage/staging.h"

namespace ckpt {
namespace {

// Reads one version of an object.
class ObjectReader final : public ReadableFile {
 public:
  ObjectReader(ObjectStore& store, Path path, ObjectInfo info)
      : store_(store),
        path_(std::move(path)),
        key_(get_object_key(path_)),
        info_(std::move(info)) {}

  int64_t read(int64_t offset, std::span<std::byte> buffer, Access /*access*/) override {
    const int64_t count = std::min<int64_t>(std::ssize(buffer), info_.size - offset);
    if (count <= 0) return 0;
    if (!store_.get_range(key_, info_.etag, offset, buffer.first(count))) throw_file_changed(path_);
    return count;
  }
  int64_t size() override { return info_.size; }
  bool is_cached(int64_t /*offset*/, int64_t /*size*/) override { return false; }

 private:
  ObjectStore& store_;
  Path path_;
  std::string key_;
  ObjectInfo info_;
};

// Deletes the part files of finished writers if `directory` has no manifest, such as those of a
// save that committed after the caller listed the files to remove.
void remove_orphaned_parts(ObjectStorage& storage, const Path& directory) {
  std::vector<std::string> names = storage.list_directory(directory);
  std::erase_if(names, [](const auto& name) { return get_part_transaction_id(name).empty(); });
  if (names.empty()) return;
  for (const LeaseInfo& lease : list_object_leases(storage, directory / kInnerStagingName)) {
    const std::string id(get_lease_transaction_id(lease.path.filename().native()));
    std::erase_if(names, [&](const auto& name) { return get_part_transaction_id(name) == id; });
  }
  if (!storage.open(directory / kNativeIndexName)) storage.remove_entries(directory, names);
}

// Deletes `names`, the index file first. A later save may reuse any name but that of a part file,
// so those deletions are conditional: they must fail if this removal stalls beyond its lease.
void remove_checkpoint_files(ObjectStorage& storage, const Path& directory,
                             const std::vector<std::string>& names) {
  ObjectLease lease(storage, directory, /*inside=*/true, /*wait=*/true);
  lease.keep_for_cleanup();
  std::set<std::string> other_names = read_journal(storage, directory);
  other_names.insert_range(names);
  storage.write_journal(directory, other_names | std::ranges::to<std::vector>());
  other_names.erase(names[0]);
  std::vector<std::string> part_names;
  std::vector<std::string> keys{get_object_key(directory / names[0]),
                                get_object_key(directory / kJournalName)};
  for (const std::string& name : other_names) {
    if (get_part_transaction_id(name).empty()) {
      keys.push_back(get_object_key(directory / name));
    } else {
      part_names.push_back(name);
    }
  }

  ObjectStore& store = storage.store();
  const size_t concurrency = store.get_limits().concurrency;
  std::vector<std::optional<ObjectInfo>> versions(keys.size());
  parallel_for(keys.size(), concurrency, {}, [&](size_t index, size_t /*worker*/) {
    versions[index] = store.head_object(keys[index]);
  });
  lease.renew();  // Confirms that no other writer had begun when `versions` were read.
  const auto remove_version = [&](size_t index) {
    if (versions[index]) store.delete_object_if_unchanged(keys[index], versions[index]->etag);
  };
  remove_version(0);
  parallel_for(keys.size() - 2, concurrency, {},
               [&](size_t index, size_t /*worker*/) { remove_version(index + 2); });
  storage.remove_entries(directory, part_names);
  remove_orphaned_parts(storage, directory);
  remove_version(1);
  lease.remove_pending_commits(names[0]);
  lease.release();
}

// Cleans up after the dead writers of the single file whose staging root is `root`. The name of
// that file is known only if it has an upload.
void revoke_outer_leases(ObjectStorage& storage, const Path& root,
                         std::span<const LeaseInfo> leases,
                         std::span<const PendingUpload> uploads) {
  const auto upload = std::ranges::find(uploads, root, [](const PendingUpload& pending) {
    return get_staging_root(pending.path, /*inside=*/false);
  });
  if (upload != uploads.end()) {
    ObjectLease(storage, upload->path, /*inside=*/false, /*wait=*/false).release();
    return;
  }
  for (const LeaseInfo& lease : leases) revoke_object_lease(storage, lease, {});
}

}  // namespace

std::string get_object_key(const Path& path) {
  const std::string& text = path.native();
  const size_t begin = text.find_first_not_of('/', is_uri(path) ? text.find('/') : 0);
  return begin == std::string::npos ? "" : text.substr(begin);
}

std::unique_ptr<ReadableFile> ObjectStorage::open(const Path& path) {
  const std::string key = get_object_key(path);
  std::optional<ObjectInfo> info = key.contains('/') ? store_.head_object(key) : std::nullopt;
  return info ? std::make_unique<ObjectReader>(store_, path, std::move(*info)) : nullptr;
}

FileType ObjectStorage::get_file_type(const Path& path) {
  const std::string key = get_object_key(path);
  if (!key.contains('/')) return FileType::kDirectory;  // A bucket.
  if (store_.head_object(key)) return FileType::kFile;
  return list_directory(path).empty() ? FileType::kMissing : FileType::kDirectory;
}

std::vector<std::string> ObjectStorage::list_directory(const Path& directory) {
  const std::string prefix = get_object_key(directory) + "/";
  const ObjectListing listing = store_.list_objects(prefix, /*recursive=*/false);
  std::set<std::string> names;
  for (const std::string& key : listing.keys) names.insert(key.substr(prefix.size()));
  for (const std::string& key : listing.prefixes) {
    names.insert(key.substr(prefix.size(), key.size() - prefix.size() - 1));
  }
  names.erase("");  // The marker object that some tools create for a directory.
  // Keys may have these components, but no path can name them.
  names.erase(".");
  names.erase("..");
  return {names.begin(), names.end()};
}

void ObjectStorage::remove_file(const Path& path) {
  store_.delete_objects(std::vector{get_object_key(path)});
}

Path ObjectStorage::remove_checkpoint(const Path& directory,
                                      const std::vector<std::string>& names) {
  if (!names.empty()) remove_checkpoint_files(*this, directory, names);
  return list_directory(directory).empty() ? Path() : directory;
}

void ObjectStorage::move_checkpoint(const Path& from, const Path& to,
                                    const std::string& index_name) {
  move_checkpoint_by_copy(*this, from, to, index_name);
}

CleanupResult ObjectStorage::remove_stale_files(const Path& directory) {
  const std::string prefix = get_object_key(directory) + "/";
  CleanupResult result;
  std::vector<PendingUpload> uploads = list_pending_uploads(*this, directory);
  for (const std::string& key : store_.list_objects(prefix, /*recursive=*/true).keys) {
    const Path path = directory / key.substr(prefix.size());
    const Path target = path.parent_path().parent_path();
    const bool is_inner =
        path.parent_path().filename() == kInnerStagingName && target.parent_path() == directory;
    const bool is_outer =
        is_outer_staging_name(path.parent_path().filename().native()) && target == directory;
    if (!is_lease_name(path.filename().native()) || (!is_inner && !is_outer)) continue;
    run_cleanup(result, [&] {
      // Checked first, so that an active writer never sees this cleanup's lease.
      const auto leases = wait_for_revocable_leases(
          target, /*wait=*/false, [&] { return list_object_leases(*this, path.parent_path()); });
      if (is_outer) {
        revoke_outer_leases(*this, path.parent_path(), leases, uploads);
      } else {
        ObjectLease lease(*this, target, /*inside=*/true, /*wait=*/false);
        if (lease.has_pending_commit()) return;
        const std::vector<std::string> names = list_abandoned_parts(*this, target);
        lease.renew();
        for (const std::string& name : names) remove_file(target / name);
      }
      if (!store_.head_object(key)) result.deleted.push_back(path.parent_path());
    });
  }
  std::erase_if(uploads, [&](const PendingUpload& upload) {
    return upload.path.parent_path().parent_path() != directory ||
           get_part_transaction_id(upload.path.filename().native()).empty();
  });
  run_cleanup(result, [&] { abort_orphaned_uploads(*this, uploads); });
  return result;
}

void ObjectStorage::remove_entries(const Path& directory, std::span<const std::string> names) {
  std::vector<std::string> keys;
  for (const std::string& name : names) keys.push_back(get_object_key(directory / name));
  if (!keys.empty()) store_.delete_objects(keys);
}

void ObjectStorage::write_journal(const Path& directory, std::span<const std::string> names) {
  const std::string text = encode_journal(names);
  store_.put_object(get_object_key(directory / kJournalName), std::as_bytes(std::span(text)), {});
}

}  // namespace ckpt
