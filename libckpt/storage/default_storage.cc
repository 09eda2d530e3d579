// Selection of the storage backend by path.
#include "storage/default_storage.h"

#include <cerrno>
#include <cstdlib>
#include <utility>

#include "base/strings.h"
#include "base/throw_error.h"
#include "storage/posix/posix_file_system.h"
#include "storage/s3/s3_store.h"
#include "storage/staging.h"

namespace ckpt {
namespace {

// The only function that maps a URI scheme to a backend.
Storage& get_storage(const Path& path) {
  static PosixFileSystem file_system;
  if (!is_uri(path)) return file_system;
  if (*path.begin() == "s3:") return s3::get_storage();
  throw_error(
      ErrorCode::kInvalid,
      "{} is a URL with an unsupported scheme. Give a path on a mounted file system, or an s3:// "
      "URI.",
      quote_string(path.native()));
}

class DefaultStorage final : public Storage {
 public:
  std::unique_ptr<ReadableFile> open(const Path& path) override {
    return get_storage(path).open(path);
  }
  FileType get_file_type(const Path& path) override {
    return get_storage(path).get_file_type(path);
  }
  std::vector<std::string> list_directory(const Path& directory) override {
    return get_storage(directory).list_directory(directory);
  }
  StorageLimits get_limits(const Path& path) override { return get_storage(path).get_limits(path); }
  std::unique_ptr<WriteTransaction> begin_transaction(const Path& path,
                                                      TransactionOptions options) override {
    return get_storage(path).begin_transaction(path, std::move(options));
  }
  std::unique_ptr<WriteTransaction> join_transaction(const Path& path,
                                                     const std::string& token) override {
    return get_storage(path).join_transaction(path, token);
  }
  void remove_file(const Path& path) override { get_storage(path).remove_file(path); }
  bool is_writable(const Path& directory) override {
    return get_storage(directory).is_writable(directory);
  }
  Path remove_checkpoint(const Path& directory, const std::vector<std::string>& names) override {
    return get_storage(directory).remove_checkpoint(directory, names);
  }
  void move_checkpoint(const Path& from, const Path& to, const std::string& index_name) override {
    if (&get_storage(from) != &get_storage(to)) {
      return move_checkpoint_by_copy(*this, from, to, index_name);
    }
    get_storage(from).move_checkpoint(from, to, index_name);
  }
  CleanupResult remove_stale_files(const Path& directory) override {
    return get_storage(directory).remove_stale_files(directory);
  }
};

// Returns "scheme://bucket/key" without empty or "." components.
Path normalize_uri(const Path& uri) {
  std::string text = uri.begin()->native() + "/";
  for (auto component = std::next(uri.begin()); component != uri.end(); ++component) {
    if (*component == "..") {
      throw_error(ErrorCode::kInvalid, "the URL {} contains \"..\". Give the full key.",
                  quote_string(uri.native()));
    }
    if (!component->empty() && *component != ".") text += "/" + component->native();
  }
  if (text.ends_with('/')) {
    throw_error(ErrorCode::kInvalid, "the URL {} has no bucket name.", quote_string(uri.native()));
  }
  return text;
}

}  // namespace

Storage& get_default_storage() {
  static DefaultStorage storage;
  return storage;
}

Storage& get_backend(Storage& storage, const Path& path) {
  return &storage == &get_default_storage() ? get_storage(path) : storage;
}

Path resolve_path(const Path& path) {
  const std::string& text = path.native();
  if (text.empty() || text.contains('\0')) {
    throw_error(ErrorCode::kInvalid, "{} is not a valid path. Give the path of the checkpoint.",
                quote_string(text));
  }
  if (is_uri(path)) {
    Path uri = normalize_uri(path);
    get_storage(uri);  // Rejects an unsupported scheme.
    return uri;
  }
  const char* home = std::getenv("HOME");
  const Path expanded = *path.begin() == "~" && home != nullptr ? home + text.substr(1) : text;
  std::error_code error;
  Path resolved = std::filesystem::absolute(expanded, error);
  if (!error) resolved = std::filesystem::weakly_canonical(resolved, error);
  errno = error.value();
  if (error) throw_errno("resolve", path);
  return resolved.has_filename() ? resolved : resolved.parent_path();
}

}  // namespace ckpt
