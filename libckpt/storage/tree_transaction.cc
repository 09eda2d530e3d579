#include "storage/tree_transaction.h"

#include <fmt/format.h>

#include <algorithm>
#include <optional>
#include <ranges>

#include "storage/default_storage.h"
#include "storage/object/object_storage.h"
#include "storage/posix/staging_directory.h"
#include "storage/staging.h"

namespace ckpt {
namespace {

// A pending directory is named "<prefix><16-digit ID>", followed by "-<name>" next to its target.
constexpr std::string_view kPendingPrefix = ".libckpt-tree-";
constexpr size_t kPendingNameLength = kPendingPrefix.size() + 16;

// Returns nullopt if `path` is not a pending directory.
std::optional<Path> find_pending_target(const Path& path) {
  const std::string name = path.filename();
  if (!name.starts_with(kPendingPrefix) || name.size() < kPendingNameLength) return std::nullopt;
  if (name.size() == kPendingNameLength) return path.parent_path();
  const std::string target_name = name.substr(kPendingNameLength + 1);
  if (target_name.empty() || target_name == "." || target_name == "..") return std::nullopt;
  return path.parent_path() / target_name;
}

std::vector<std::string> list_if_directory(Storage& storage, const Path& path) {
  if (storage.get_file_type(path) != FileType::kDirectory) return {};
  return storage.list_directory(path);
}

}  // namespace

std::unique_ptr<TreeTransaction> begin_tree_transaction(Storage& storage, const Path& path,
                                                        bool wait) {
  Storage& backend = get_backend(storage, path);
  if (auto* file_system = dynamic_cast<FileSystem*>(&backend)) {
    return begin_file_system_tree(*file_system, path, wait);
  }
  return begin_object_tree(dynamic_cast<ObjectStorage&>(backend), path, wait);
}

CleanupResult recover_trees(Storage& storage, const Path& directory) {
  auto* file_system = dynamic_cast<FileSystem*>(&get_backend(storage, directory));
  CleanupResult result;
  for (const std::string& name : list_if_directory(storage, directory)) {
    const Path path = directory / name;
    run_cleanup(result, [&] {
      if (const std::optional<Path> target = find_pending_target(path)) {
        // A committed transaction must be completed before its tree is read.
        const bool is_committed = storage.get_file_type(path / kJournalName) == FileType::kFile;
        begin_tree_transaction(storage, *target, /*wait=*/is_committed);
        result.deleted.push_back(path);
      } else if (file_system != nullptr && is_outer_staging_name(name)) {
        remove_abandoned_staging_root(*file_system, path);
      }
    });
  }
  return result;
}

Path get_pending_directory(const Path& target, bool inside, uint64_t id) {
  const std::string name = fmt::format("{}{:016x}", kPendingPrefix, id);
  return inside ? target / name : target.parent_path() / (name + "-" + target.filename().native());
}

std::vector<Path> list_pending_directories(Storage& storage, const Path& target, bool inside) {
  const Path directory = inside ? target : target.parent_path();
  std::vector<Path> paths;
  for (const std::string& name : list_if_directory(storage, directory)) {
    if (find_pending_target(directory / name) == target) paths.push_back(directory / name);
  }
  return paths;
}

void move_to_front(std::vector<std::string>& names, const std::vector<std::string>& first_names) {
  for (const std::string& name : first_names | std::views::reverse) {
    if (std::erase(names, name) > 0) names.insert(names.begin(), name);
  }
}

}  // namespace ckpt
