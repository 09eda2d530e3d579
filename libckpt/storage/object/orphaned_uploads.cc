#include "storage/object/orphaned_uploads.h"

#include <algorithm>
#include <map>

#include "base/throw_error.h"
#include "storage/lease.h"
#include "storage/staging.h"

namespace ckpt {
namespace {

// Unlike run_ignoring_errors(), this lets a cancellation propagate.
void run_ignoring_io_errors(const auto& action) {
  try {
    action();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kIo) throw;
  }
}

}  // namespace

std::vector<PendingUpload> list_pending_uploads(ObjectStorage& storage, const Path& directory) {
  const std::string prefix = get_object_key(directory) + "/";
  std::vector<PendingUpload> uploads;
  run_ignoring_io_errors([&] {
    for (MultipartUpload& upload : storage.store().list_uploads(prefix)) {
      Path path = directory.native() + "/" + upload.key.substr(prefix.size());
      uploads.push_back({std::move(path), std::move(upload)});
    }
  });
  return uploads;
}

void abort_orphaned_uploads(ObjectStorage& storage, std::span<const PendingUpload> uploads,
                            const Path& ignored_lease) {
  std::map<Path, bool> has_lease_by_root;
  const auto has_lease = [&](const Path& root) {
    if (!has_lease_by_root.contains(root)) {
      has_lease_by_root[root] =
          std::ranges::any_of(storage.list_directory(root), [&](const std::string& name) {
            return is_lease_name(name) && root / name != ignored_lease;
          });
    }
    return has_lease_by_root.at(root);
  };
  for (const PendingUpload& pending : uploads) {
    const Path& path = pending.path;
    const bool may_be_single_file = get_part_transaction_id(path.filename().native()).empty();
    if (has_lease(get_staging_root(path.parent_path(), /*inside=*/true)) ||
        (may_be_single_file && has_lease(get_staging_root(path, /*inside=*/false)))) {
      continue;
    }
    run_ignoring_io_errors([&] { storage.store().abort_upload(pending.upload); });
  }
}

}  // namespace ckpt
