#include "support/crash_file_system.h"

#include <algorithm>
#include <map>
#include <utility>

#include "base/throw_error.h"

namespace ckpt::test {

struct CrashFileSystem::Inode {
  using Entries = std::map<std::string, Ref>;

  bool is_directory = false;
  std::string bytes{};
  std::string durable_bytes{};
  bool sync_failed = false;
  std::weak_ptr<FileLock> lock{};

  /// A directory's entries after one change. A rename is two changes that become durable together.
  struct Version {
    Entries entries{};
    Inode* partner = nullptr;
    size_t partner_version = 0;
  };
  std::vector<Version> versions{1};
  size_t durable_version = 0;

  Entries& entries() { return versions.back().entries; }

  void persist(size_t version) {
    while (durable_version < version) {
      const Version& next = versions[++durable_version];
      if (next.partner != nullptr) next.partner->persist(next.partner_version);
    }
  }
};

class CrashFileSystem::OpenFile final : public ReadableFile, public WritableFile {
 public:
  OpenFile(CrashFileSystem& owner, Ref inode) : owner_(owner), inode_(inode) {}

  int64_t read(int64_t offset, std::span<std::byte> buffer, Access /*access*/) override {
    const std::lock_guard guard(owner_.mutex_);
    if (offset >= size()) return 0;
    return static_cast<int64_t>(
        inode_->bytes.copy(reinterpret_cast<char*>(buffer.data()), buffer.size(), offset));
  }

  void write(int64_t offset, std::span<const std::byte> bytes, Access /*access*/) override {
    const auto copy_prefix = [&](size_t count) {
      const std::lock_guard guard(owner_.mutex_);
      inode_->bytes.resize(std::max(inode_->bytes.size(), offset + count));
      std::copy_n(reinterpret_cast<const char*>(bytes.data()), count,
                  inode_->bytes.begin() + offset);
    };
    copy_prefix(bytes.size() / 2);
    owner_.before_change();
    copy_prefix(bytes.size());
  }

  int64_t size() override {
    const std::lock_guard guard(owner_.mutex_);
    return std::ssize(inode_->bytes);
  }

  bool is_cached(int64_t /*offset*/, int64_t /*size*/) override { return true; }
  void reserve(int64_t /*size*/) override {}

  void sync_and_close() override {
    // As on Linux, a retry after a failure reports success and writes nothing.
    if (std::exchange(inode_->sync_failed, true)) return;
    owner_.before_change();
    const std::lock_guard guard(owner_.mutex_);
    inode_->sync_failed = false;
    inode_->durable_bytes = inode_->bytes;
  }

 private:
  CrashFileSystem& owner_;
  Ref inode_;
};

CrashFileSystem::CrashFileSystem() { make_inode(/*is_directory=*/true); }

CrashFileSystem::~CrashFileSystem() = default;

CrashFileSystem::Ref CrashFileSystem::make_inode(bool is_directory) {
  return inodes_.emplace_back(std::make_unique<Inode>(Inode{is_directory})).get();
}

void CrashFileSystem::simulate_power_loss(std::mt19937* random) {
  for (const auto& inode : inodes_) {
    if (random != nullptr) inode->persist((*random)() % inode->versions.size());
  }
  for (const auto& inode : inodes_) {
    inode->bytes = inode->durable_bytes;
    inode->versions.resize(inode->durable_version + 1);
  }
}

CrashFileSystem::Ref CrashFileSystem::find_inode(const Path& path) {
  const std::lock_guard guard(mutex_);
  Ref inode = inodes_[0].get();
  for (const Path& name : path.relative_path()) {
    const auto entry = inode->entries().find(name);
    if (entry == inode->entries().end()) return nullptr;
    inode = entry->second;
  }
  return inode;
}

CrashFileSystem::Ref CrashFileSystem::get_directory(const Path& path) {
  Ref directory = find_inode(path);
  if (!directory || !directory->is_directory)
    throw_error(ErrorCode::kIo, "no directory {}", path.native());
  return directory;
}

void CrashFileSystem::set_entry(const Path& path, Ref inode) {
  Ref directory = get_directory(path.parent_path());
  Inode::Entries changed = directory->entries();
  changed.erase(path.filename());
  if (inode) changed[path.filename()] = inode;
  directory->versions.push_back({std::move(changed)});
}

void CrashFileSystem::set_entries(const Path& first, Ref first_inode, const Path& second,
                                  Ref second_inode) {
  Ref first_parent = get_directory(first.parent_path());
  Ref second_parent = get_directory(second.parent_path());
  set_entry(first, first_inode);
  const size_t version = first_parent->versions.size() - 1;
  set_entry(second, second_inode);
  first_parent->versions[version].partner = second_parent;
  first_parent->versions[version].partner_version = second_parent->versions.size() - 1;
  second_parent->versions.back().partner = first_parent;
  second_parent->versions.back().partner_version = version;
}

std::unique_ptr<ReadableFile> CrashFileSystem::open(const Path& path) {
  Ref inode = find_inode(path);
  return inode && !inode->is_directory ? std::make_unique<OpenFile>(*this, inode) : nullptr;
}

std::unique_ptr<WritableFile> CrashFileSystem::create_file(const Path& path, FileMode /*mode*/) {
  before_change();
  const std::lock_guard guard(mutex_);
  if (find_inode(path)) throw_error(ErrorCode::kIo, "{} exists", path.native());
  set_entry(path, make_inode(/*is_directory=*/false));
  return std::make_unique<OpenFile>(*this, find_inode(path));
}

std::unique_ptr<FileLock> CrashFileSystem::try_lock(const Path& path) {
  struct Holder final : FileLock {
    std::shared_ptr<FileLock> token = std::make_shared<FileLock>();
  };
  before_change();
  const std::lock_guard guard(mutex_);
  if (!find_inode(path.parent_path())) return nullptr;
  if (!find_inode(path)) set_entry(path, make_inode(/*is_directory=*/false));
  if (has_locks && !find_inode(path)->lock.expired()) return nullptr;
  auto holder = std::make_unique<Holder>();
  find_inode(path)->lock = holder->token;
  return holder;
}

FileType CrashFileSystem::get_file_type(const Path& path) {
  Ref inode = find_inode(path);
  return !inode ? FileType::kMissing : inode->is_directory ? FileType::kDirectory : FileType::kFile;
}

std::vector<std::string> CrashFileSystem::list_directory(const Path& directory) {
  const std::lock_guard guard(mutex_);
  std::vector<std::string> names;
  for (const auto& [name, inode] : get_directory(directory)->entries()) names.push_back(name);
  return names;
}

void CrashFileSystem::create_directory(const Path& path, FileMode /*mode*/) {
  before_change();
  const std::lock_guard guard(mutex_);
  if (!find_inode(path)) set_entry(path, make_inode(/*is_directory=*/true));
  get_directory(path);
}

void CrashFileSystem::rename(const Path& from, const Path& to) {
  before_change();
  const std::lock_guard guard(mutex_);
  Ref moved = find_inode(from);
  Ref replaced = find_inode(to);
  if (!moved || (moved->is_directory && !has_directory_renames) ||
      (replaced &&
       (replaced->is_directory != moved->is_directory || !replaced->entries().empty()))) {
    throw_error(ErrorCode::kIo, "cannot move {} to {}", from.native(), to.native());
  }
  set_entries(to, moved, from, nullptr);
}

bool CrashFileSystem::try_rename_directory(const Path& from, const Path& to) {
  if (has_directory_renames) rename(from, to);
  return has_directory_renames;
}

bool CrashFileSystem::try_exchange(const Path& first, const Path& second) {
  if (!has_exchange) return false;
  before_change();
  const std::lock_guard guard(mutex_);
  if (!find_inode(first) || !find_inode(second)) return false;
  set_entries(first, find_inode(second), second, find_inode(first));
  return true;
}

bool CrashFileSystem::try_link(const Path& from, const Path& to) {
  if (!has_links) return false;
  before_change();
  const std::lock_guard guard(mutex_);
  if (!find_inode(from) || find_inode(to)) return false;
  set_entry(to, find_inode(from));
  return true;
}

void CrashFileSystem::remove(const Path& path) {
  before_change();
  const std::lock_guard guard(mutex_);
  Ref inode = find_inode(path);
  if (inode && !inode->entries().empty())
    throw_error(ErrorCode::kIo, "{} is not empty", path.native());
  if (inode) set_entry(path, nullptr);
}

void CrashFileSystem::sync_directory(const Path& path) {
  before_change();
  const std::lock_guard guard(mutex_);
  Ref directory = get_directory(path);
  directory->persist(directory->versions.size() - 1);
}

}  // namespace ckpt::test
