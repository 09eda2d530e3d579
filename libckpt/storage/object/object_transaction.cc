// WriteTransaction on object storage. Data files are uploaded under their final names, and one
// conditional write of the index file commits them.
#include <algorithm>
#include <mutex>
#include <set>
#include <utility>

#include "base/strings.h"
#include "base/throw_error.h"
#include "storage/object/object_lease.h"
#include "storage/object/object_storage.h"
#include "storage/object/object_writer.h"
#include "storage/staging.h"

namespace ckpt {
namespace {

class ObjectFile final : public WritableFile {
 public:
  /// `on_close` runs when all bytes have been passed to `writer`.
  ObjectFile(std::shared_ptr<ObjectWriter> writer, std::function<void(ObjectWriter&)> on_close)
      : writer_(std::move(writer)), on_close_(std::move(on_close)) {}

  void write(int64_t offset, std::span<const std::byte> bytes, Access /*access*/) override {
    writer_->write(offset, bytes);
  }
  void reserve(int64_t size) override { writer_->reserve(size); }
  [[nodiscard]] StorageLimits get_limits() const override { return writer_->get_limits(); }
  void sync_and_close() override {
    writer_->flush();
    on_close_(*writer_);
  }

 private:
  std::shared_ptr<ObjectWriter> writer_;
  std::function<void(ObjectWriter&)> on_close_;
};

class ObjectTransaction final : public WriteTransaction {
 public:
  /// Begins a transaction.
  ObjectTransaction(ObjectStorage& storage, const Path& path, const TransactionOptions& options,
                    std::unique_ptr<ObjectLease> lease)
      : WriteTransaction(path, options.is_directory, lease->id()),
        storage_(storage),
        token_(lease->path().filename()),
        lease_(std::move(lease)),
        replaced_(options.find_replaced_files ? options.find_replaced_files() : ReplacedFiles()) {}

  /// Joins a transaction.
  ObjectTransaction(ObjectStorage& storage, const Path& path, const std::string& token)
      : WriteTransaction(path, /*is_directory=*/true, parse_lease_transaction_id(token)),
        storage_(storage),
        token_(token) {}

  ObjectTransaction(const ObjectTransaction&) = delete;
  ObjectTransaction& operator=(const ObjectTransaction&) = delete;
  ~ObjectTransaction() override { abort(); }

  [[nodiscard]] std::string get_token() const override { return token_; }

  [[nodiscard]] bool is_name_in_use(const std::string& name) const override {
    return storage_.get_file_type(path() / name) != FileType::kMissing;
  }

  std::unique_ptr<WritableFile> create_file(const std::string& name) override {
    add_name(name);
    return std::make_unique<ObjectFile>(
        std::make_shared<ObjectWriter>(storage_.store(), get_object_key(path() / name)),
        [this](ObjectWriter& writer) {
          if (!writer.publish("")) throw_path_busy(path());
        });
  }

  bool reuse_file(const Path& source, const std::string& name) override {
    if (!can_reuse_file(source)) return false;
    add_name(name);
    return storage_.store().copy_object(get_object_key(source), get_object_key(path() / name));
  }

  bool can_reuse_file(const Path& source) override { return *source.begin() == *path().begin(); }

  std::unique_ptr<WritableFile> create_index_file(const std::string& name) override {
    index_path_ = name.empty() ? path() : path() / name;
    const std::string key = get_object_key(index_path_);
    // If commit() finds the lease intact, no other writer had begun when this ETag was read.
    index_etag_ = storage_.store().head_object(key).value_or(ObjectInfo()).etag;
    index_ = std::make_shared<ObjectWriter>(storage_.store(), key);
    return std::make_unique<ObjectFile>(index_, [](ObjectWriter& /*writer*/) {});
  }

  bool add_remote_file(const std::string& name, int64_t size) override {
    add_name(name);
    const auto info = storage_.store().head_object(get_object_key(path() / name));
    if (!info) lease_->renew();  // Throws if a revocation deleted the file.
    return info && info->size == size;
  }

  Path create_scratch_directory(bool is_local) override {
    return is_local ? local_scratch_.get_path() : lease_->get_scratch_directory();
  }

  std::vector<Path> commit() override {
    if (!lease_) throw_lease_revoked(path());
    const std::string index_name = index_path_.filename();
    const auto is_new = [&](const std::string& name) {
      return name == index_name || data_names_.contains(name);
    };
    std::erase_if(replaced_.checkpoint, is_new);
    std::erase_if(replaced_.stale, is_new);
    if (lease_->has_pending_commit(index_name)) replaced_.stale.clear();
    const std::vector<std::string>& old_names = replaced_.checkpoint;
    if (is_directory() && (index_etag_.empty() || !std::ranges::all_of(old_names, is_part_name))) {
      std::vector<std::string> names(data_names_.begin(), data_names_.end());
      names.append_range(old_names);
      if (index_etag_.empty()) names.push_back(index_name);
      append_to_journal(names);
    }
    lease_->begin_commit(index_name);
    is_outcome_unknown_ = true;
    const bool is_published = index_->publish(index_etag_);
    is_outcome_unknown_ = false;
    if (!is_published) throw_lease_revoked(path());

    // From here on, abort() must not delete the new files.
    const std::unique_ptr<ObjectLease> lease = std::move(lease_);
    std::vector<Path> deleted;
    if (!index_etag_.empty()) deleted.push_back(index_path_);
    const auto remove = [&](std::span<const std::string> names) {
      storage_.remove_entries(path(), names);
      for (const std::string& name : names) deleted.push_back(path() / name);
    };
    // The index file of another format may take precedence over the new one.
    const size_t index_count = !old_names.empty() && !is_part_name(old_names[0]) ? 1 : 0;
    if (!std::ranges::all_of(replaced_.stale, is_part_name))
      remove(std::exchange(replaced_.stale, {}));
    remove(std::span(old_names).first(index_count));
    run_ignoring_errors([&] {
      remove(replaced_.stale);
      remove(std::span(old_names).subspan(index_count));
      lease->remove_pending_commits(index_name);
      lease->abort_uploads(index_name);
      if (is_directory() && !lease->has_pending_commit(index_name)) {
        storage_.remove_file(path() / kJournalName);
      }
      lease->release();
    });
    return deleted;
  }

  void abort() noexcept override {
    index_.reset();
    if (lease_ && !is_outcome_unknown_) run_ignoring_errors([&] { remove_data_files(); });
    lease_.reset();
  }

 private:
  static bool is_part_name(const std::string& name) {
    return !get_part_transaction_id(name).empty();
  }

  // The journal must list a file that has no transaction ID in its name before that exists. Only
  // rank 0 writes it, so it calls add_remote_file() before another rank creates such a file.
  void add_name(const std::string& name) {
    const std::lock_guard guard(mutex_);
    const bool is_new = data_names_.insert(name).second;
    if (is_new && lease_ && !is_part_name(name)) append_to_journal({name});
  }

  void append_to_journal(std::vector<std::string> names) {
    if (lease_) lease_->renew();
    const std::set<std::string> existing = read_journal(storage_, path());
    if (!std::exchange(has_journal_, true)) owns_journal_ = existing.empty();
    names.append_range(existing);
    storage_.write_journal(path(), names);
  }

  void remove_data_files() {
    std::vector<std::string> names(data_names_.begin(), data_names_.end());
    // After a revocation, another writer may have reused any name but that of a part file.
    const bool holds_lease =
        !lease_->is_committing() && run_ignoring_errors([&] { lease_->renew(); });
    if (!holds_lease) std::erase_if(names, [](const auto& name) { return !is_part_name(name); });
    lease_->abort_uploads();
    storage_.remove_entries(path(), names);
    if (holds_lease && owns_journal_) storage_.remove_file(path() / kJournalName);
    if (lease_->is_committing()) lease_->release();
  }

  ObjectStorage& storage_;
  std::string token_;
  std::unique_ptr<ObjectLease> lease_;  // Null on a rank that joined, and after the end.
  ReplacedFiles replaced_;
  LocalScratchDirectory local_scratch_;
  std::mutex mutex_;
  std::set<std::string> data_names_;
  Path index_path_;
  std::string index_etag_;  // Empty if the index file does not exist.
  std::shared_ptr<ObjectWriter> index_;
  bool has_journal_ = false;
  bool owns_journal_ = false;
  bool is_outcome_unknown_ = false;
};

}  // namespace

std::unique_ptr<WriteTransaction> ObjectStorage::begin_transaction(const Path& path,
                                                                   TransactionOptions options) {
  if (options.find_replaced_files)
    options.find_replaced_files();  // A rejection must write nothing.
  if (options.is_directory ? open(path) != nullptr : get_file_type(path) == FileType::kDirectory) {
    throw_type_change_unsupported(path, options.is_directory);
  }
  auto lease = std::make_unique<ObjectLease>(*this, path, options.is_directory, /*wait=*/true);
  return std::make_unique<ObjectTransaction>(*this, path, options, std::move(lease));
}

std::unique_ptr<WriteTransaction> ObjectStorage::join_transaction(const Path& path,
                                                                  const std::string& token) {
  auto transaction = std::make_unique<ObjectTransaction>(*this, path, token);
  const Path lease_path = get_staging_root(path, /*inside=*/true) / token;
  if (!store_.head_object(get_object_key(lease_path))) {
    throw_error(
        ErrorCode::kIo,
        "this rank does not see {}, which rank 0 created. All ranks must use the same endpoint.",
        quote_string(lease_path.native()));
  }
  return transaction;
}

}  // namespace ckpt
