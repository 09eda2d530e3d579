// WriteTransaction on a mounted file system.
#include <algorithm>
#include <mutex>
#include <set>
#include <sstream>
#include <utility>

#include "base/nonce.h"
#include "base/strings.h"
#include "base/throw_error.h"
#include "storage/file_bytes.h"
#include "storage/posix/file_system.h"
#include "storage/posix/sequential_file.h"
#include "storage/posix/staging_directory.h"
#include "storage/staging.h"

namespace ckpt {
namespace {

// What a rank needs to add files to a transaction. It is the content of the token.
struct StagingInfo {
  Path output;  // The staged file or directory.
  FileMode file_mode{};
  bool is_sequential = false;
};

bool is_part_file(const std::string& name) { return !get_part_transaction_id(name).empty(); }

class FileSystemTransaction final : public WriteTransaction {
 public:
  /// Begins a transaction.
  FileSystemTransaction(FileSystem& file_system, const Path& path, TransactionOptions options,
                        std::unique_ptr<StagingDirectory> staging)
      : WriteTransaction(path, options.is_directory, staging->id()),
        file_system_(file_system),
        options_(std::move(options)),
        info_{staging->path() / kOutputName},
        staging_(std::move(staging)) {}

  /// Joins a transaction.
  FileSystemTransaction(FileSystem& file_system, const Path& path, uint64_t id, StagingInfo info)
      : WriteTransaction(path, /*is_directory=*/true, id),
        file_system_(file_system),
        info_(std::move(info)) {}

  FileSystemTransaction(const FileSystemTransaction&) = delete;
  FileSystemTransaction& operator=(const FileSystemTransaction&) = delete;
  ~FileSystemTransaction() override { abort(); }

  /// `replaced` is the result of find_replaced_files() before the staging directory was created.
  void prepare_output(ReplacedFiles replaced) {
    if (staging_->has_recovered()) {
      replaced = options_.find_replaced_files();
      // Frees the space before the new files are written.
      if (is_directory()) run_ignoring_errors([&] { remove_stale_entries(replaced.stale); });
    }
    const FileType type = file_system_.get_file_type(path());
    const FileMode target_mode = file_system_.get_mode(path());
    FileMode directory_mode;
    if (type == FileType::kFile) {
      info_.file_mode = target_mode;
      if (target_mode) directory_mode = target_mode->for_directory();
    } else if (!replaced.checkpoint.empty()) {
      info_.file_mode = file_system_.get_mode(path() / replaced.checkpoint[0]);
      // The new files are no more accessible than any old one. All part files have the same mode.
      for (const std::string& name : std::span(replaced.checkpoint).subspan(1)) {
        const FileMode mode = file_system_.get_mode(path() / name);
        if (mode && info_.file_mode) info_.file_mode->bits &= mode->bits;
        if (!get_part_transaction_id(name).empty()) break;
      }
    }
    if (type == FileType::kDirectory && !is_directory() && target_mode &&
        (info_.file_mode || (target_mode->bits & 0044) != 0044)) {
      if (!info_.file_mode) info_.file_mode = {0644, target_mode->user_id, target_mode->group_id};
      info_.file_mode->bits &= target_mode->bits & 0666;
    }
    if (file_system_.is_fuse(staging_->path())) probe_file_operations();
    if (type != FileType::kMissing && (type == FileType::kDirectory) != is_directory()) {
      const Path probe = staging_->path() / "directory";
      file_system_.create_directory(probe, {});
      if (!file_system_.try_rename_directory(probe, staging_->path() / "renamed-directory")) {
        throw_type_change_unsupported(path(), is_directory());
      }
    }
    if (is_directory()) file_system_.create_directory(info_.output, directory_mode);
  }

  [[nodiscard]] std::string get_token() const override {
    const Permissions mode = info_.file_mode.value_or(Permissions{});
    return fmt::format("{:d} {} {} {} {:d} {}", info_.file_mode.has_value(), mode.bits,
                       mode.user_id, mode.group_id, info_.is_sequential, info_.output.native());
  }

  [[nodiscard]] bool is_name_in_use(const std::string& name) const override {
    return file_system_.get_file_type(path() / name) != FileType::kMissing;
  }

  std::unique_ptr<WritableFile> create_file(const std::string& name) override {
    add_name(name);
    return create_staged_file(info_.output / name, info_.file_mode);
  }

  bool reuse_file(const Path& source, const std::string& name) override {
    if (!file_system_.try_link(source, info_.output / name)) return false;
    add_name(name);
    return true;
  }

  bool can_reuse_file(const Path& source) override {
    const Path link = info_.output.parent_path() / make_nonce();
    if (!file_system_.try_link(source, link)) return false;
    file_system_.remove(link);
    return true;
  }

  std::unique_ptr<WritableFile> create_index_file(const std::string& name) override {
    if (name.empty()) return create_staged_file(info_.output, info_.file_mode);
    index_name_ = name;
    const FileMode mode = file_system_.get_mode(path() / name);
    return create_staged_file(info_.output / name, mode ? mode : info_.file_mode);
  }

  bool add_remote_file(const std::string& name, int64_t size) override {
    if (!add_name(name)) return true;
    const std::unique_ptr<ReadableFile> file = file_system_.open(info_.output / name);
    if (!file) staging_->check_not_revoked();
    return file && file->size() == size;
  }

  Path create_scratch_directory(bool is_local) override {
    if (is_local && info_.is_sequential) return local_scratch_.get_path();
    Path scratch = staging_->path() / "scratch";
    file_system_.create_directory(scratch, {});
    return scratch;
  }

  std::vector<Path> commit() override {
    if (!staging_) throw_lease_revoked(path());
    try {
      publish_output();
    } catch (const Error&) {
      staging_->check_not_revoked();
      throw;
    }
    staging_.reset();
    return std::move(deleted_);
  }

  void abort() noexcept override {
    if (staging_ && is_publishing_) run_ignoring_errors([&] { withdraw_data_files(); });
    staging_.reset();
  }

 private:
  // Returns whether `name` is new.
  bool add_name(const std::string& name) {
    const std::lock_guard guard(mutex_);
    return data_names_.insert(name).second;
  }

  std::unique_ptr<WritableFile> create_staged_file(const Path& staged, FileMode mode) {
    try {
      std::unique_ptr<WritableFile> file = file_system_.create_file(staged, mode);
      return info_.is_sequential ? make_sequential_file(std::move(file)) : std::move(file);
    } catch (const Error&) {
      if (staging_) staging_->check_not_revoked();
      throw;
    }
  }

  // Detects the limitations of a FUSE mount before any data is written.
  void probe_file_operations() {
    const Path probe = staging_->path() / "probe";
    const Path renamed = staging_->path() / "renamed-probe";
    const std::byte byte{};
    info_.is_sequential = !run_ignoring_errors([&] {
      const std::unique_ptr<WritableFile> file = file_system_.create_file(renamed, {});
      for (const int64_t offset : {1, 0}) file->write(offset, {&byte, 1}, Access::kCached);
      file->sync_and_close();
    });
    write_and_close(*file_system_.create_file(probe, {}), "");
    try {
      file_system_.rename(probe, renamed);
    } catch (const Error& error) {
      throw_error(ErrorCode::kIo,
                  "cannot save to {}: its file system cannot rename files, which an atomic commit "
                  "requires. For a mounted S3 bucket, give its s3:// URL instead. Cause: {}",
                  quote_string(path().native()), error.what());
    }
  }

  void publish_output() {
    const ReplacedFiles replaced = options_.find_replaced_files();
    const FileType type = file_system_.get_file_type(path());
    if (is_directory() && type == FileType::kDirectory) return publish_in_place(replaced);
    if (is_directory()) file_system_.sync_directory(info_.output);
    if (type == FileType::kDirectory || (type == FileType::kFile && is_directory())) {
      staging_->replace_target();
    } else if (!is_directory()) {
      file_system_.rename(info_.output, path());
    } else if (!file_system_.try_rename_directory(info_.output, path())) {
      staging_->mark_target_incomplete();
      file_system_.sync_directory(path().parent_path());  // The staging root must be durable first.
      file_system_.create_directory(path(), {});
      has_created_target_ = true;
      return publish_in_place(replaced);
    }
    file_system_.sync_directory(path().parent_path());
    if (type == FileType::kFile) deleted_.push_back(path());
    record_deleted(replaced.checkpoint);
    record_deleted(replaced.stale);
  }

  // Readers start from the index file, so the new one is published last and the old one is deleted
  // first.
  void publish_in_place(const ReplacedFiles& replaced) {
    const std::vector<std::string> data_names(data_names_.begin(), data_names_.end());
    std::vector<std::string> old_names = replaced.checkpoint;
    std::vector<std::string> stale_names;
    for (const std::string& name : replaced.stale) {
      (is_part_file(name) ? old_names : stale_names).push_back(name);
    }
    remove_stale_entries(stale_names);
    const bool replaces_index = is_name_in_use(index_name_);
    const std::set<std::string> other_writers = staging_->list_other_writers();
    std::erase_if(old_names, [&](const std::string& name) {
      return name == index_name_ || data_names_.contains(name) ||
             other_writers.contains(std::string(get_part_transaction_id(name)));
    });

    is_publishing_ = true;
    std::vector<std::string> journal = data_names;
    journal.append_range(old_names);
    if (!replaces_index) journal.push_back(index_name_);
    has_journal_ = !std::ranges::all_of(journal, is_part_file);
    if (has_journal_) {
      file_system_.write_journal(path(), staging_->path() / "journal", journal, info_.file_mode);
    }
    for_each_file(data_names, [&](const std::string& name) {
      file_system_.rename(info_.output / name, path() / name);
    });
    file_system_.sync_directory(path());
    file_system_.rename(info_.output / index_name_, path() / index_name_);
    is_publishing_ = false;
    if (replaces_index) deleted_.push_back(path() / index_name_);
    file_system_.sync_directory(path());
    std::span<const std::string> remaining = old_names;
    if (!remaining.empty() && !is_part_file(remaining[0])) {
      // The index file of another format may take precedence over the new one.
      remove_entries(remaining.first(1));
      file_system_.sync_directory(path());
      remaining = remaining.subspan(1);
    }
    // The process that created the directory may have died before this sync.
    file_system_.sync_directory(path().parent_path());
    run_ignoring_errors([&] {
      remove_entries(remaining);
      if (has_journal_ && !remaining.empty()) file_system_.sync_directory(path());
      staging_->discard_file(path() / kJournalName);
    });
  }

  // Undoes publish_in_place() if it did not publish the index file.
  void withdraw_data_files() {
    if (file_system_.get_file_type(info_.output / index_name_) != FileType::kFile) return;
    std::vector<std::string> names(data_names_.begin(), data_names_.end());
    std::erase_if(names, [&](const std::string& name) {
      return file_system_.get_file_type(info_.output / name) != FileType::kMissing;
    });
    staging_->check_not_revoked();
    remove_entries(names);
    if (!has_created_target_ && !has_journal_) return;
    file_system_.sync_directory(path());
    staging_->discard_file(path() / kJournalName);
    if (has_created_target_) file_system_.remove(path());
  }

  void remove_stale_entries(std::span<const std::string> names) {
    if (names.empty()) return;
    file_system_.sync_directory(path());  // The change that made them stale must be durable first.
    staging_->check_not_revoked();
    remove_entries(names);
    file_system_.sync_directory(path());
  }

  void remove_entries(std::span<const std::string> names) {
    for_each_file(names, [&](const std::string& name) { staging_->discard_file(path() / name); });
    record_deleted(names);
  }

  void record_deleted(std::span<const std::string> names) {
    for (const std::string& name : names) deleted_.push_back(path() / name);
  }

  FileSystem& file_system_;
  TransactionOptions options_;
  StagingInfo info_;
  std::unique_ptr<StagingDirectory> staging_;  // Null on a rank that joined, and after the end.
  LocalScratchDirectory local_scratch_;
  std::mutex mutex_;
  std::set<std::string> data_names_;
  std::string index_name_;
  std::vector<Path> deleted_;
  bool is_publishing_ = false;
  bool has_journal_ = false;
  bool has_created_target_ = false;
};

}  // namespace

std::unique_ptr<WriteTransaction> FileSystem::begin_transaction(const Path& path,
                                                                TransactionOptions options) {
  if (!options.find_replaced_files) options.find_replaced_files = [] { return ReplacedFiles(); };
  ReplacedFiles replaced = options.find_replaced_files();  // A rejection must create nothing.
  const bool inside = options.is_directory && get_file_type(path) == FileType::kDirectory;
  auto staging = std::make_unique<StagingDirectory>(*this, path, inside, /*wait=*/true);
  auto transaction =
      std::make_unique<FileSystemTransaction>(*this, path, std::move(options), std::move(staging));
  transaction->prepare_output(std::move(replaced));
  return transaction;
}

std::unique_ptr<WriteTransaction> FileSystem::join_transaction(const Path& path,
                                                               const std::string& token) {
  std::istringstream fields(token);
  bool has_mode = false;
  Permissions mode;
  StagingInfo info;
  std::string output;
  std::getline(fields >> has_mode >> mode.bits >> mode.user_id >> mode.group_id >>
                   info.is_sequential >> std::ws,
               output, '\0');
  info.output = output;
  if (has_mode) info.file_mode = mode;
  const uint64_t id = parse_lease_transaction_id(info.output.parent_path().filename().native());
  if (get_file_type(info.output) != FileType::kDirectory) {
    throw_error(
        ErrorCode::kIo,
        "this rank does not see {}, which rank 0 created. The path must be on a file system that "
        "all ranks share, not on a local disk of each host.",
        quote_string(output));
  }
  return std::make_unique<FileSystemTransaction>(*this, path, id, std::move(info));
}

}  // namespace ckpt
