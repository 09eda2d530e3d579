// The interface to where checkpoints are stored. docs/storage.md describes the commit protocols.
// All types are thread-safe unless noted, and failures throw Error with the path and the cause.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace ckpt {

/// A file system path, or a URI such as "s3://bucket/key".
using Path = std::filesystem::path;

/// The address, offset and size of a direct transfer must be multiples of this.
inline constexpr int64_t kDirectAlignment = 4096;

constexpr int64_t align_down(int64_t offset) {
  return offset / kDirectAlignment * kDirectAlignment;
}
constexpr int64_t align_up(int64_t offset) { return align_down(offset + kDirectAlignment - 1); }

/// kDirect bypasses the page cache where the file system supports that, and is kCached elsewhere.
enum class Access { kCached, kDirect };

struct StorageLimits {
  int64_t request_bytes = 0;       ///< The efficient size of one read or write.
  int64_t alignment = 1;           ///< Of direct transfers. 1 if there are none.
  int concurrency = 0;             ///< Requests to keep in flight. 0 if the CPU count is the limit.
  bool sequential_writes = false;  ///< Whether files are stored in consecutive, equal parts.
};

class ReadableFile {
 public:
  virtual ~ReadableFile() = default;

  /// Returns the number of bytes read, which is less than `buffer.size()` only at end of file.
  virtual int64_t read(int64_t offset, std::span<std::byte> buffer, Access access) = 0;
  [[nodiscard]] virtual int64_t size() = 0;

  /// Estimates whether the page cache holds the `size` bytes at `offset`.
  [[nodiscard]] virtual bool is_cached(int64_t offset, int64_t size) = 0;
};

class WritableFile {
 public:
  virtual ~WritableFile() = default;

  /// Each byte must be written exactly once, with no gaps. Calls may be concurrent, but must start
  /// in increasing `offset` order. No call waits indefinitely for a preceding range.
  virtual void write(int64_t offset, std::span<const std::byte> bytes, Access access) = 0;

  /// A hint, before the first write, that at least `size` bytes will be written.
  virtual void reserve(int64_t size) = 0;

  /// Whether writes to one file run one at a time, so that several files fill faster than one.
  [[nodiscard]] virtual bool serializes_writes() const { return false; }

  /// The limits of the storage, or default values for a mounted file system.
  [[nodiscard]] virtual StorageLimits get_limits() const { return {}; }

  /// Makes the contents durable and closes the file. After a failure the contents are undefined.
  virtual void sync_and_close() = 0;
};

/// The files in the target directory that a transaction deletes, by name.
struct ReplacedFiles {
  std::vector<std::string> checkpoint{};  ///< Of the replaced checkpoint, its index file first.
  std::vector<std::string> stale{};       ///< Left by an interrupted commit.
};

struct TransactionOptions {
  bool is_directory = true;  ///< Whether the output is a directory of files, or a single file.
  /// Examines the path, and throws if its contents must not be replaced. May be called several
  /// times, until commit(). If empty, no file in an existing directory is deleted.
  std::function<ReplacedFiles()> find_replaced_files{};
};

/// Writes one checkpoint. After any crash or race, the path holds the complete old checkpoint or
/// the complete new one. Rank 0 begins and commits it; other ranks join it to add part files.
/// Destroying it calls abort(). It must not outlive its Storage or its files.
class WriteTransaction {
 public:
  virtual ~WriteTransaction() = default;

  [[nodiscard]] const Path& path() const { return path_; }
  [[nodiscard]] bool is_directory() const { return is_directory_; }

  /// A random number. Part file names contain it, which identifies their writer.
  [[nodiscard]] uint64_t id() const { return id_; }

  /// The argument of Storage::join_transaction() on the other ranks.
  [[nodiscard]] virtual std::string get_token() const = 0;

  /// Whether the target directory has an entry `name`, which create_file() then must not be given.
  [[nodiscard]] virtual bool is_name_in_use(const std::string& name) const = 0;

  /// Creates a data file of a directory output. The caller calls sync_and_close() on every file.
  virtual std::unique_ptr<WritableFile> create_file(const std::string& name) = 0;

  /// Adds the committed file `source` as `name` without transferring its bytes: a hard link or a
  /// server-side copy. Returns false if that is not possible, for any reason.
  virtual bool reuse_file(const Path& source, const std::string& name) = 0;

  /// Whether reuse_file() can be expected to work for `source`.
  [[nodiscard]] virtual bool can_reuse_file(const Path& source) = 0;

  // The remaining functions are for the rank that began the transaction, one thread at a time.

  /// Creates the file whose publication commits the transaction: the one that lists the data files,
  /// or, with an empty `name`, the only file of a single-file output. It may replace a file.
  virtual std::unique_ptr<WritableFile> create_index_file(const std::string& name = {}) = 0;

  /// Includes a data file that another rank wrote in the commit. Returns false if it is not visible
  /// with `size` bytes. Thread-safe.
  [[nodiscard]] virtual bool add_remote_file(const std::string& name, int64_t size) = 0;

  /// Returns a directory for temporary files, which is deleted when the transaction ends. It is on
  /// a mounted file system if `is_local`, and otherwise in this Storage, visible to all ranks.
  virtual Path create_scratch_directory(bool is_local) = 0;

  /// Publishes the files durably, then deletes the replaced ones. Returns the paths of the files
  /// that were overwritten or deleted. Throws kBusy if another writer revoked the transaction.
  virtual std::vector<Path> commit() = 0;

  /// Deletes the uncommitted files. Has no effect after commit(), or on a rank that joined.
  virtual void abort() noexcept = 0;

 protected:
  WriteTransaction(Path path, bool is_directory, uint64_t id)
      : path_(std::move(path)), is_directory_(is_directory), id_(id) {}

 private:
  Path path_;
  bool is_directory_;
  uint64_t id_;
};

enum class FileType { kMissing, kFile, kDirectory, kOther };

struct CleanupResult {
  std::vector<Path> deleted{};
  std::vector<std::string> errors{};
};

/// Every function takes a path that resolve_path() returned, or a path below one.
class Storage {
 public:
  virtual ~Storage() = default;

  /// Opens a regular file for reading. Returns null if there is none.
  virtual std::unique_ptr<ReadableFile> open(const Path& path) = 0;

  /// Follows symbolic links. In object storage, a directory is a prefix of at least one key.
  virtual FileType get_file_type(const Path& path) = 0;

  /// Returns the names of the entries, in no particular order.
  virtual std::vector<std::string> list_directory(const Path& directory) = 0;

  virtual StorageLimits get_limits(const Path& path) = 0;

  /// Creates the parents of `path`, and deletes what dead writers left for it. Throws kBusy if a
  /// running writer has a transaction on `path`.
  virtual std::unique_ptr<WriteTransaction> begin_transaction(const Path& path,
                                                              TransactionOptions options) = 0;

  /// Throws kIo if this process does not share storage with the one that issued `token`.
  virtual std::unique_ptr<WriteTransaction> join_transaction(const Path& path,
                                                             const std::string& token) = 0;

  /// Whether the permissions of `directory` allow changing its entries.
  virtual bool is_writable(const Path& directory) = 0;

  /// Deletes a file, or a symbolic link but not its target, if it exists.
  virtual void remove_file(const Path& path) = 0;

  /// Deletes `names`, the files of a checkpoint with its index file first, so that after a crash it
  /// is complete or absent. Other entries are kept: in "<directory>.other-files" where directories
  /// can be renamed, and otherwise in place. Returns the directory that holds them, or an empty
  /// path. Throws before any change unless is_writable(directory).
  virtual Path remove_checkpoint(const Path& directory, const std::vector<std::string>& names) = 0;

  /// Moves a checkpoint directory to the unused path `to`. After a crash it is complete at one or
  /// both paths. Without directory renames, its files are copied, `index_name` last, and then
  /// deleted; subdirectories stay at `from`.
  virtual void move_checkpoint(const Path& from, const Path& to, const std::string& index_name) = 0;

  /// Deletes what dead writers and interrupted removals left in a directory of checkpoints, and
  /// continues after an entry that cannot be deleted.
  virtual CleanupResult remove_stale_files(const Path& directory) = 0;
};

/// Returns a Storage that forwards each call to the backend for its path.
Storage& get_default_storage();

/// Returns the absolute path with `~` expanded, symbolic links resolved and no trailing slash, or
/// the normalized URI. Throws kInvalid for an empty path and for an unsupported URI scheme.
Path resolve_path(const Path& path);

}  // namespace ckpt
