// Cleanup of the multipart uploads that no writer can complete any more.
//
// An upload can outlive its lease: the server may create it after the cleanup of its killed writer,
// and a retried request creates a second one. So the cleanup runs at the end of every write, and
// identifies such an upload by the absence of a lease.
#pragma once

#include <span>
#include <vector>

#include "storage/object/object_storage.h"

namespace ckpt {

struct PendingUpload {
  Path path;
  MultipartUpload upload;
};

/// Returns the unfinished uploads in `directory` and below it. Returns none if the server rejects
/// the request, which needs a permission that a save otherwise does not.
std::vector<PendingUpload> list_pending_uploads(ObjectStorage& storage, const Path& directory);

/// Aborts each of `uploads` unless its path or its directory has a lease other than
/// `ignored_lease`. A writer creates its lease before its uploads, and this lists the leases after
/// `uploads` were listed, so it aborts no upload of a writer that can still commit.
void abort_orphaned_uploads(ObjectStorage& storage, std::span<const PendingUpload> uploads,
                            const Path& ignored_lease = {});

}  // namespace ckpt
