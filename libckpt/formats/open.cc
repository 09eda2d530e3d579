#include "ckpt/formats/open.h"

#include "base/strings.h"
#include "base/throw_error.h"
#include "formats/format.h"
#include "formats/native/native_source.h"
#include "formats/native/step_paths.h"
#include "formats/replacement.h"
#include "storage/staging.h"

namespace ckpt {
namespace {

// Probes an unresolved path. A symbolic link to a file is not resolved, so that an index file in a
// download cache finds the shards in its directory.
PathProbe probe_path(Storage& storage, const Path& path) {
  const Path resolved = resolve_path(path);
  if (storage.get_file_type(resolved) != FileType::kFile || !path.has_filename())
    return {storage, resolved};
  return {storage,
          resolve_path(path.has_parent_path() ? path.parent_path() : ".") / path.filename()};
}

}  // namespace

std::unique_ptr<Source> open_unrecorded(const Path& path, Storage& storage) {
  const Path resolved = resolve_path(path);
  if (const Path location = resolve_pending_replacement(storage, resolved); location != resolved) {
    return open_unrecorded(location, storage);
  }
  for (const Format& format : get_formats()) {
    if (!format.index_name.empty() &&
        storage.get_file_type(resolved / format.index_name) != FileType::kMissing) {
      return format.open({storage, resolved, format.index_name});
    }
  }
  if (const std::vector<int64_t> steps = list_saved_steps(storage, resolved); !steps.empty()) {
    return open_native(get_step_path(resolved, steps.back()), storage);
  }
  PathProbe probe = probe_path(storage, path);
  const bool is_uncommitted = !extract_uncommitted_files(probe).empty();
  if (const Format* format = detect_format(probe)) return format->open(probe);
  if (probe.file) throw_unknown_file(probe);
  if (is_uncommitted) {
    throw_error(ErrorCode::kNotFound,
                "there is no checkpoint at {}: a save or removal is in progress there, or was "
                "interrupted.",
                quote_string(resolved.native()));
  }
  // Reports why there is no checkpoint, unless a save has committed since the probe.
  return open_native(resolved, storage);
}

void record_checkpoint_read(const Path& path, const SourceInfo& info) {
  // The two paths differ for a run directory and for a symbolic link.
  record_step_read(path, info.id);
  record_step_read(info.path, info.id);
}

std::unique_ptr<Source> open(const Path& path, Storage& storage) {
  std::unique_ptr<Source> source = open_unrecorded(path, storage);
  record_checkpoint_read(path, source->info());
  return source;
}

}  // namespace ckpt
