#include "manager/remove.h"

#include <fmt/format.h>

#include "base/strings.h"
#include "formats/replacement.h"
#include "storage/staging.h"

namespace ckpt {

bool remove_checkpoint(const Path& path, const RemovalLog& log, Storage& storage) {
  // A symbolic link in the last component is not resolved.
  const Path named =
      is_uri(path) ? resolve_path(path)
                   : std::filesystem::absolute(path.has_filename() ? path : path.parent_path());
  const std::string message = fmt::format("deleted {}.", quote_string(named.native()));
  const auto report_write_protection = [&] {
    log.warning(
        fmt::format("{} is write-protected, so it was not deleted.", quote_string(named.native())));
    return false;
  };
  const bool is_link = !is_uri(named) && std::filesystem::is_symlink(named);
  if (is_link || storage.get_file_type(named) == FileType::kFile) {
    if (!is_link && !storage.is_writable(named)) return report_write_protection();
    storage.remove_file(named);
    log.info(message);
    return true;
  }
  const PathProbe probe(storage, resolve_path(path));
  if (probe.type != FileType::kDirectory) return true;
  const std::vector<std::string> names = list_checkpoint_files(probe);
  if (names.empty()) return true;
  if (!storage.is_writable(probe.path) || !storage.is_writable(probe.path / names[0])) {
    return report_write_protection();
  }
  const Path kept = storage.remove_checkpoint(probe.path, names);
  log.info(message);
  if (!kept.empty()) {
    log.info(fmt::format("kept the files that were not part of the deleted checkpoint in {}.",
                         quote_string(kept.native())));
  }
  return true;
}

void remove_stale_files(const Path& directory, const RemovalLog& log, Storage& storage) {
  const CleanupResult result = storage.remove_stale_files(directory);
  for (const Path& path : result.deleted) {
    log.info(fmt::format("deleted {}, which an interrupted save or removal left.",
                         quote_string(path.native())));
  }
  for (const std::string& error : result.errors) {
    log.warning(fmt::format("cannot delete a temporary directory: {}", error));
  }
}

}  // namespace ckpt
