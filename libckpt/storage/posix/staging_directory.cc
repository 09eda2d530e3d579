#include "storage/posix/staging_directory.h"

#include <thread>
#include <utility>

#include "base/nonce.h"
#include "base/strings.h"
#include "base/throw_error.h"
#include "storage/staging.h"

namespace ckpt {
namespace {

constexpr std::string_view kLockName = "lock";
constexpr int kMaxLockAttempts = 3;

// Returns the entries of a staging root other than the lock and `own_name`.
std::vector<std::string> list_root(FileSystem& file_system, const Path& root,
                                   const std::string& own_name = {}) {
  std::vector<std::string> names;
  try {
    if (file_system.is_real_directory(root)) names = file_system.list_directory(root);
  } catch (const Error&) {  // The last writer to finish deletes the root.
    if (file_system.get_file_type(root) != FileType::kMissing) throw;
  }
  std::erase_if(names,
                [&](const std::string& name) { return name == kLockName || name == own_name; });
  return names;
}

std::vector<LeaseInfo> list_leases(FileSystem& file_system, const Path& root,
                                   const std::string& own_name = {}) {
  std::vector<LeaseInfo> leases;
  for (const std::string& name : list_root(file_system, root, own_name)) {
    if (is_lease_name(name)) leases.push_back({root / name, file_system.get_age(root / name)});
  }
  return leases;
}

void revoke_lease(FileSystem& file_system, const Path& staging) {
  if (!file_system.is_real_directory(staging)) return file_system.remove(staging);
  for (const std::string& name : file_system.list_directory(staging)) {
    Path entry = staging / name;
    // Renamed first, so that its writer cannot publish it while it is partly deleted.
    if (name == kOutputName && file_system.is_real_directory(entry)) {
      const Path renamed = staging / make_nonce();
      if (file_system.try_rename_directory(entry, renamed)) entry = renamed;
    }
    file_system.remove_tree(entry);
  }
  file_system.remove(staging);
}

// Deletes the old contents of `target` in `root`, or moves them back if `target` is missing.
void finish_replacement(FileSystem& file_system, const Path& root, const Path& target) {
  const Path displaced = root / kDisplacedName;
  if (file_system.get_file_type(displaced) == FileType::kMissing) return;
  if (file_system.get_file_type(target) == FileType::kMissing) {
    return file_system.rename(displaced, target);
  }
  file_system.sync_directory(target.parent_path());  // The replacement must be durable first.
  file_system.remove_tree(displaced);
}

// Deletes `leases` in `root`, and the files of releases that had only the lock, which the caller
// holds. `target` is empty if it is unknown. Returns whether there was anything to delete.
bool clear_root(FileSystem& file_system, const Path& root, const Path& target,
                const std::vector<LeaseInfo>& leases, const std::string& own_name = {}) {
  const std::vector<std::string> names = list_root(file_system, root, own_name);
  if (names.empty()) return false;
  // A staging directory may hold old contents, whose replacement must be durable first.
  file_system.sync_directory(root.parent_path());
  for (const LeaseInfo& lease : leases) {
    if (lease.path.parent_path() != root) continue;
    const auto revoke = [&] { revoke_lease(file_system, lease.path); };
    if (run_ignoring_errors(revoke)) continue;
    // The files of a dead writer, which may be another user's, only waste space.
    if (get_writer_state(lease.path.filename().native()) != WriterState::kDead) revoke();
  }
  if (!target.empty()) finish_replacement(file_system, root, target);
  for (const std::string& name : names) {
    if (is_lease_name(name) || name == kDisplacedName) continue;
    run_ignoring_errors([&] { file_system.remove_tree(root / name); });
  }
  return true;
}

// Fails if another writer has entered the root.
void remove_root(FileSystem& file_system, const Path& root, std::unique_ptr<FileLock> lock) {
  file_system.remove(root / kLockName);
  lock.reset();  // NFS keeps an unlinked file under another name while it is open.
  file_system.remove(root);
}

}  // namespace

StagingDirectory::StagingDirectory(FileSystem& file_system, Path target, bool inside, bool wait)
    : file_system_(file_system),
      target_(std::move(target)),
      root_(get_staging_root(target_, inside)),
      other_root_(get_staging_root(target_, !inside)),
      path_(root_ / lease_.name()) {
  if (!inside) file_system_.create_directories(target_.parent_path());
  try {
    create_and_lock();
    lease_.start_renewal([this] { file_system_.touch(path_); });
    revoke_other_writers(wait);
  } catch (...) {
    release();
    throw;
  }
}

StagingDirectory::~StagingDirectory() { release(); }

// Retries, because a writer that is finishing deletes the lock file and the root.
void StagingDirectory::create_and_lock() {
  // The staged files must not be accessible to users who cannot access the target.
  FileMode mode = root_.parent_path() == target_ ? FileMode() : file_system_.get_mode(target_);
  if (mode) mode = mode->for_directory();
  for (int attempt = 1;; ++attempt) {
    try {
      file_system_.create_directory(root_, {});
      if (file_system_.is_symlink(root_)) {
        throw_error(ErrorCode::kInvalid, "cannot save to {}: {} is a symbolic link. Remove it.",
                    quote_string(target_.native()), quote_string(root_.native()));
      }
      if (!lock_) lock_ = file_system_.try_lock(root_ / kLockName);
      if (!lock_) throw_path_busy(target_);
      return file_system_.create_directory(path_, mode);
    } catch (const Error&) {
      if (attempt == kMaxLockAttempts) throw;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(5 * attempt));
  }
}

void StagingDirectory::revoke_other_writers(bool wait) {
  std::unique_ptr<FileLock> other_lock;
  if (file_system_.is_real_directory(other_root_)) {
    const bool is_lockable =
        run_ignoring_errors([&] { other_lock = file_system_.try_lock(other_root_ / kLockName); });
    if (is_lockable && !other_lock && file_system_.is_real_directory(other_root_)) {
      throw_path_busy(target_);
    }
  }
  const std::vector<LeaseInfo> leases = wait_for_revocable_leases(target_, wait, [&] {
    std::vector<LeaseInfo> found = list_leases(file_system_, root_, lease_.name());
    found.append_range(list_leases(file_system_, other_root_));
    return found;
  });
  has_recovered_ = clear_root(file_system_, root_, target_, leases, lease_.name());
  if (other_lock) {
    has_recovered_ |= clear_root(file_system_, other_root_, target_, leases);
    run_ignoring_errors([&] { remove_root(file_system_, other_root_, std::move(other_lock)); });
  }
}

void StagingDirectory::release() noexcept {
  lease_.stop_renewal();
  if (!lock_) return;
  run_ignoring_errors([&] {
    if (holds_old_contents_) {
      file_system_.sync_directory(target_.parent_path());
      check_not_revoked();
      finish_replacement(file_system_, root_, target_);
    }
    file_system_.remove_tree(path_);
    if (is_target_incomplete_ && file_system_.is_real_directory(target_) &&
        file_system_.list_directory(target_).empty()) {
      return;
    }
    remove_root(file_system_, root_, std::move(lock_));
  });
  lock_.reset();
}

void StagingDirectory::check_not_revoked() const {
  if (file_system_.get_file_type(path_) != FileType::kDirectory) throw_lease_revoked(target_);
}

void StagingDirectory::discard_file(const Path& file) const {
  if (!get_part_transaction_id(file.filename().native()).empty()) {
    file_system_.remove(file);
  } else if (file_system_.get_file_type(file) != FileType::kMissing ||
             file_system_.is_symlink(file)) {
    file_system_.rename(file, path_ / make_nonce());
  }
}

std::set<std::string> StagingDirectory::list_other_writers() const {
  std::set<std::string> ids;
  for (const Path& root : {root_, other_root_}) {
    for (const std::string& name : list_root(file_system_, root, lease_.name())) {
      if (is_lease_name(name) && get_writer_state(name) != WriterState::kDead) {
        ids.emplace(get_lease_transaction_id(name));
      }
    }
  }
  return ids;
}

void StagingDirectory::replace_target() {
  holds_old_contents_ = true;
  if (file_system_.try_exchange(path_ / kOutputName, target_)) return;
  check_not_revoked();
  file_system_.rename(target_, root_ / kDisplacedName);
  file_system_.rename(path_ / kOutputName, target_);
}

void remove_abandoned_staging_root(FileSystem& file_system, const Path& root) {
  if (file_system.get_file_type(root / kDisplacedName) != FileType::kMissing) return;
  std::unique_ptr<FileLock> lock = file_system.try_lock(root / kLockName);
  if (!lock) return;
  clear_root(file_system, root, {}, wait_for_revocable_leases(root, /*wait=*/false, [&] {
               return list_leases(file_system, root);
             }));
  remove_root(file_system, root, std::move(lock));
}

}  // namespace ckpt
