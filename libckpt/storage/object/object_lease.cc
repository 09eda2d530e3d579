#include "storage/object/object_lease.h"

#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include "base/parallel.h"
#include "base/throw_error.h"
#include "storage/file_bytes.h"
#include "storage/object/orphaned_uploads.h"

namespace ckpt {
namespace {

constexpr std::string_view kCommittingState = "committing ";
constexpr std::string_view kRevokedState = "revoked";
constexpr int64_t kMaxStateBytes = 4096;

// A writer that began to commit this long ago is assumed never to send its request.
constexpr std::chrono::hours kMaxCommitDelay{24};

struct LeaseObject {
  std::string etag;
  std::string state;
};

// Returns nothing if the lease is missing, or changes during the read.
std::optional<LeaseObject> read_lease(ObjectStore& store, const std::string& key) {
  const std::optional<ObjectInfo> info = store.head_object(key);
  if (!info) return std::nullopt;
  std::string state(std::min(info->size, kMaxStateBytes), '\0');
  if (!state.empty() &&
      !store.get_range(key, info->etag, 0, std::as_writable_bytes(std::span(state)))) {
    return std::nullopt;
  }
  return LeaseObject{info->etag, std::move(state)};
}

// Returns the new ETag, or nothing if the lease does not have `etag`.
std::optional<std::string> replace_lease(ObjectStore& store, const std::string& key,
                                         std::string_view state, const std::string& etag) {
  if (auto new_etag = store.put_object(key, std::as_bytes(std::span(state)), etag)) return new_etag;
  const std::optional<LeaseObject> current = read_lease(store, key);  // The response may be lost.
  return current && current->state == state ? std::optional(current->etag) : std::nullopt;
}

Path get_scratch_path(const Path& lease_path) { return lease_path.native() + "-scratch"; }

void remove_lease(ObjectStorage& storage, const Path& lease_path) {
  ObjectStore& store = storage.store();
  const std::string prefix = get_object_key(get_scratch_path(lease_path)) + "/";
  const std::vector<std::string> keys = store.list_objects(prefix, /*recursive=*/true).keys;
  if (!keys.empty()) {
    for (const PendingUpload& pending :
         list_pending_uploads(storage, get_scratch_path(lease_path))) {
      store.abort_upload(pending.upload);
    }
    store.delete_objects(keys);
  }
  storage.remove_file(lease_path);
}

bool is_inner_lease(const Path& lease_path) {
  return lease_path.parent_path().filename() == kInnerStagingName;
}

void remove_writer_parts(ObjectStorage& storage, const Path& lease_path, const Path& target) {
  if (target.empty() || !is_inner_lease(lease_path)) return;
  const std::string id(get_lease_transaction_id(lease_path.filename().native()));
  std::vector<std::string> names = storage.list_directory(target);
  std::erase_if(names,
                [&](const std::string& name) { return get_part_transaction_id(name) != id; });
  storage.remove_entries(target, names);
}

}  // namespace

std::vector<LeaseInfo> list_object_leases(ObjectStorage& storage, const Path& root,
                                          const Path& ignored_lease) {
  std::vector<LeaseInfo> leases;
  for (const std::string& name : storage.list_directory(root)) {
    if (!is_lease_name(name) || root / name == ignored_lease) continue;
    const auto info = storage.store().head_object(get_object_key(root / name));
    if (info) leases.push_back({root / name, info->age});
  }
  return leases;
}

std::optional<std::string> revoke_object_lease(ObjectStorage& storage, const LeaseInfo& lease,
                                               const Path& target) {
  const std::string key = get_object_key(lease.path);
  const std::optional<LeaseObject> current = read_lease(storage.store(), key);
  if (!current) {
    if (storage.store().head_object(key)) throw_path_busy(target);
    return std::nullopt;
  }
  if (!current->state.starts_with(kCommittingState)) {
    if (!replace_lease(storage.store(), key, kRevokedState, current->etag)) throw_path_busy(target);
    remove_writer_parts(storage, lease.path, target);
  } else if (lease.age < kMaxCommitDelay) {
    // Even a dead writer's request may still be in flight.
    return current->state.substr(kCommittingState.size());
  }
  remove_lease(storage, lease.path);
  return std::nullopt;
}

ObjectLease::ObjectLease(ObjectStorage& storage, Path target, bool inside, bool wait)
    : storage_(storage),
      target_(std::move(target)),
      path_(get_staging_root(target_, inside) / holder_.name()) {
  try {
    renew();
    holder_.start_renewal([this] { renew(); });
    const auto list_other_leases = [&] {
      const size_t root_count = get_object_key(target_).contains('/') ? 2 : 1;
      std::array<std::vector<LeaseInfo>, 2> leases;  // Inside the target, and next to it.
      parallel_for(root_count, root_count, {}, [&](size_t index, size_t /*worker*/) {
        leases[index] = list_object_leases(storage_, get_staging_root(target_, index == 0), path_);
      });
      leases[0].append_range(leases[1]);
      return leases[0];
    };
    const std::vector<LeaseInfo> leases =
        wait_for_revocable_leases(target_, wait, list_other_leases);
    for (const LeaseInfo& lease : leases) {
      if (auto index_name = revoke_object_lease(storage_, lease, target_)) {
        pending_commits_.push_back({lease.path, std::move(*index_name)});
      }
    }
    if (!leases.empty()) abort_uploads();
  } catch (...) {
    holder_.stop_renewal();
    run_ignoring_errors([&] { storage_.remove_file(path_); });
    throw;
  }
}

ObjectLease::~ObjectLease() {
  holder_.stop_renewal();
  if (is_kept_ || is_committing_) return;
  run_ignoring_errors([&] {
    remove_writer_parts(storage_, path_, target_);
    release();
  });
}

bool ObjectLease::has_pending_commit(const std::string& index_name) const {
  return std::ranges::any_of(pending_commits_, [&](const PendingCommit& commit) {
    return index_name.empty() ||
           (commit.index_name != index_name &&
            get_writer_state(commit.lease_path.filename().native()) != WriterState::kDead);
  });
}

void ObjectLease::renew() {
  const std::lock_guard guard(mutex_);
  if (!is_committing_) write_state(fmt::format("writing {}", ++renewal_count_));
}

void ObjectLease::begin_commit(const std::string& index_name) {
  const std::lock_guard guard(mutex_);
  write_state(std::string(kCommittingState) + index_name);
  is_committing_ = true;
}

void ObjectLease::write_state(const std::string& state) {
  const std::string key = get_object_key(path_);
  if (!etag_.empty()) {
    // Read first, because MinIO accepts If-Match for a missing key, and because an earlier renewal
    // may have succeeded without a response.
    if (storage_.store().head_object(key).value_or(ObjectInfo()).etag != etag_) {
      const std::optional<LeaseObject> current = read_lease(storage_.store(), key);
      if (!current || current->state == kRevokedState) throw_lease_revoked(target_);
      etag_ = current->etag;
    }
  }
  const std::optional<std::string> etag = replace_lease(storage_.store(), key, state, etag_);
  if (!etag) throw_lease_revoked(target_);
  etag_ = *etag;
}

void ObjectLease::remove_pending_commits(const std::string& index_name) {
  if (has_pending_commit(index_name)) return;
  for (const PendingCommit& commit : pending_commits_) remove_lease(storage_, commit.lease_path);
}

void ObjectLease::abort_uploads(std::string_view index_name) {
  const bool is_directory = is_inner_lease(path_);
  std::vector<PendingUpload> uploads =
      list_pending_uploads(storage_, is_directory ? target_ : target_.parent_path());
  std::optional<std::set<std::string>> journal;
  // Other programs may be uploading other files to the directory.
  std::erase_if(uploads, [&](const PendingUpload& upload) {
    if (!is_directory) return upload.path != target_;
    if (upload.path.parent_path() != target_) return true;
    const std::string name = upload.path.filename();
    if (name == index_name || !get_part_transaction_id(name).empty()) return false;
    if (!journal) journal = read_journal(storage_, target_);
    return !journal->contains(name);
  });
  abort_orphaned_uploads(storage_, uploads, path_);
}

Path ObjectLease::get_scratch_directory() {
  has_scratch_directory_ = true;
  return get_scratch_path(path_);
}

void ObjectLease::release() {
  holder_.stop_renewal();
  is_kept_ = true;
  has_scratch_directory_ ? remove_lease(storage_, path_) : storage_.remove_file(path_);
}

}  // namespace ckpt
