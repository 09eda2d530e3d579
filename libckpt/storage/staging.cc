#include "storage/staging.h"

#include <algorithm>
#include <cstdlib>

#include "base/strings.h"
#include "base/throw_error.h"
#include "codec/digest.h"
#include "storage/default_storage.h"
#include "storage/file_bytes.h"
#include "storage/posix/posix_file_system.h"
#include "storage/tree_transaction.h"

namespace ckpt {
namespace {

constexpr size_t kIdDigitCount = 16;
constexpr int64_t kMaxJournalBytes = 64 << 20;
constexpr int64_t kCopyBufferBytes = 16 << 20;

void copy_file_contents(Storage& storage, const Path& source, WritableFile& destination) {
  const std::unique_ptr<ReadableFile> file = storage.open(source);
  if (!file) throw_file_changed(source);
  const int64_t size = file->size();
  destination.reserve(size);
  for (int64_t offset = 0; offset < size; offset += kCopyBufferBytes) {
    const int64_t count = std::min(kCopyBufferBytes, size - offset);
    const std::string bytes = read_bytes(*file, offset, count);
    if (std::ssize(bytes) != count) throw_file_changed(source);
    destination.write(offset, std::as_bytes(std::span(bytes)), Access::kCached);
  }
  destination.sync_and_close();
}

}  // namespace

void run_cleanup(CleanupResult& result, const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kBusy) result.errors.emplace_back(error.what());
  }
}

// pathlib normalizes "s3://bucket" to "s3:/bucket", so one slash suffices.
bool is_uri(const Path& path) {
  return path.has_parent_path() && path.begin()->native().ends_with(':');
}

std::string make_hidden_name(std::string_view prefix, const Path& target) {
  return fmt::format("{}{:016x}", prefix, compute_digest(target.filename().native()).low);
}

Path get_staging_root(const Path& target, bool inside) {
  return inside ? target / kInnerStagingName
                : target.parent_path() / make_hidden_name(kHiddenPrefix, target);
}

bool is_outer_staging_name(std::string_view name) {
  return name.size() == kHiddenPrefix.size() + kIdDigitCount && name.starts_with(kHiddenPrefix) &&
         name.find_first_not_of("0123456789abcdef", kHiddenPrefix.size()) == std::string::npos;
}

std::string_view get_part_transaction_id(std::string_view name) {
  constexpr std::string_view kPrefix = "part-";
  constexpr std::string_view kSuffix = ".libckpt";
  constexpr size_t kMinNumberLength = kIdDigitCount + 6;  // The ID, "-" and the rank.
  if (!name.starts_with(kPrefix) || !name.ends_with(kSuffix)) return {};
  name = name.substr(kPrefix.size(), name.size() - kPrefix.size() - kSuffix.size());
  const bool is_part = name.size() >= kMinNumberLength &&
                       name.find_first_not_of("0123456789abcdef-") == std::string::npos;
  return is_part ? name.substr(0, kIdDigitCount) : std::string_view();
}

// Each name ends with a zero byte.
std::string encode_journal(std::span<const std::string> names) {
  std::string text;
  for (const std::string& name : names) text += name + '\0';
  return text;
}

std::set<std::string> read_journal(Storage& storage, const Path& directory) {
  return {std::from_range, read_journal_entries(storage, directory)};
}

std::vector<std::string> read_journal_entries(Storage& storage, const Path& directory) {
  const std::unique_ptr<ReadableFile> file = storage.open(directory / kJournalName);
  if (!file) return {};
  const std::string text = read_bytes(*file, 0, std::min(file->size(), kMaxJournalBytes));
  std::vector<std::string> names;
  for (size_t begin = 0, end = 0; (end = text.find('\0', begin)) != std::string::npos;
       begin = end + 1) {
    names.push_back(text.substr(begin, end - begin));
  }
  return names;
}

bool has_uncommitted_files(Storage& storage, const Path& directory) {
  return storage.get_file_type(directory / kJournalName) != FileType::kMissing ||
         storage.get_file_type(directory / kInnerStagingName) != FileType::kMissing ||
         // Without directory renames, the directory is empty before the journal and after it.
         (storage.list_directory(directory).empty() &&
          storage.get_file_type(get_staging_root(directory, /*inside=*/false)) !=
              FileType::kMissing);
}

std::vector<std::string> list_abandoned_parts(Storage& storage, const Path& directory) {
  if (storage.get_file_type(directory) != FileType::kDirectory) return {};
  std::vector<std::string> names = storage.list_directory(directory);
  if (std::ranges::contains(names, kNativeIndexName)) return {};
  const std::set<std::string> journal = read_journal(storage, directory);
  std::erase_if(names, [&](const std::string& name) { return !journal.contains(name); });
  const size_t other_count = std::erase_if(
      names, [](const std::string& name) { return get_part_transaction_id(name).empty(); });
  if (!journal.empty() && other_count == 0) names.emplace_back(kJournalName);
  return names;
}

Path resolve_pending_replacement(Storage& storage, const Path& target) {
  if (is_uri(target) || storage.get_file_type(target) != FileType::kMissing) return target;
  const Path displaced = get_staging_root(target, /*inside=*/false) / kDisplacedName;
  return storage.get_file_type(displaced) == FileType::kMissing ? target : displaced;
}

Path make_unique_path(Storage& storage, const std::string& base) {
  Path path = base;
  for (int number = 2; storage.get_file_type(path) != FileType::kMissing; ++number) {
    path = fmt::format("{}-{}", base, number);
  }
  return path;
}

std::vector<std::string> copy_checkpoint(Storage& storage, const Path& from, const Path& to,
                                         const std::string& index_name) {
  if (storage.get_file_type(from) == FileType::kFile) {
    const auto transaction = storage.begin_transaction(to, {.is_directory = false});
    copy_file_contents(storage, from, *transaction->create_index_file());
    transaction->commit();
    return {};
  }
  std::vector<std::string> names = storage.list_directory(from);
  std::erase_if(names, [&](const std::string& name) {
    return name.starts_with(kHiddenPrefix) || storage.get_file_type(from / name) != FileType::kFile;
  });
  if (!names.empty()) {
    // A corrupt checkpoint may lack its index file. Any other file then commits the copy.
    std::ranges::partition(names, [&](const std::string& name) { return name == index_name; });
    const std::unique_ptr<WriteTransaction> transaction = storage.begin_transaction(to, {});
    for (const std::string& name : std::span(names).subspan(1)) {
      if (transaction->reuse_file(from / name, name)) continue;
      copy_file_contents(storage, from / name, *transaction->create_file(name));
    }
    copy_file_contents(storage, from / names[0], *transaction->create_index_file(names[0]));
    transaction->commit();
    if (auto* file_system = dynamic_cast<FileSystem*>(&get_backend(storage, to))) {
      if (const FileMode mode = file_system->get_mode(from)) file_system->set_mode(to, *mode);
    }
  }
  return names;
}

void move_checkpoint_by_copy(Storage& storage, const Path& from, const Path& to,
                             const std::string& index_name) {
  const bool is_file = storage.get_file_type(from) == FileType::kFile;
  const std::vector<std::string> names = copy_checkpoint(storage, from, to, index_name);
  if (is_file) return storage.remove_file(from);
  storage.remove_checkpoint(from, names);
}

void throw_type_change_unsupported(const Path& path, bool is_directory_output) {
  throw_error(ErrorCode::kInvalid,
              "cannot replace the {} {} with a {}: its storage cannot rename directories, so the "
              "replacement would not be atomic. Delete it first, or choose another path.",
              is_directory_output ? "file" : "directory", quote_string(path.native()),
              is_directory_output ? "directory" : "file");
}

LocalScratchDirectory::~LocalScratchDirectory() {
  std::error_code ignored;
  if (!path_.empty()) std::filesystem::remove_all(path_, ignored);
}

const Path& LocalScratchDirectory::get_path() {
  if (!path_.empty()) return path_;
  const char* parent = std::getenv("TMPDIR");
  std::string name =
      Path(parent != nullptr && *parent != '\0' ? parent : "/tmp") / "libckpt-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) throw_errno("create the temporary directory", name);
  return path_ = name;
}

}  // namespace ckpt
