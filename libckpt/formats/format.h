// The registry of checkpoint formats.
#pragma once

#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "ckpt/state/source.h"
#include "ckpt/storage/storage.h"

namespace ckpt {

/// The type and first contents of a path, read once for all formats' detectors.
struct PathProbe {
  static constexpr int64_t kHeadBytes = 4096;

  /// `path` must be resolved.
  PathProbe(Storage& storage, Path path);

  /// Describes the directory `path` by its entry `name` alone, without accessing the storage.
  PathProbe(Storage& storage, Path path, std::string_view name);

  [[nodiscard]] bool contains(std::string_view name) const;

  Storage& storage;
  Path path;
  FileType type;
  std::shared_ptr<ReadableFile> file;  ///< Null unless it is a file.
  int64_t size = 0;                    ///< Of a file.
  std::string head;                    ///< A file's first bytes.
  std::vector<std::string> names;      ///< A directory's entries, sorted.
};

struct FormatOptions {
  int64_t max_shard_bytes = 0;  ///< Zero for one file.
  ProgressCallback on_progress{};
  int ranks = 0;  ///< For DCP and native: the rank count to shard for. Zero lets the writer choose.
  bool requires_index = false;  ///< For safetensors: writes an index even for a single shard.
  bool compress = false;        ///< For the native format.
  std::map<std::string, double> metrics{};  ///< For the native format.
};

/// The new device tags of the tensors whose tags change.
using Retags = std::unordered_map<TensorId, Device>;

/// Any of the functions may be null.
struct Format {
  std::string_view name;                     ///< The value of `--to` and of SourceInfo::format.
  std::vector<std::string_view> suffixes{};  ///< Of the outputs that get this format by default.

  /// Detects the format by content. Accepts a truncated file too, so that `open` can report it.
  bool (*detect)(const PathProbe& probe) = nullptr;
  std::unique_ptr<Source> (*open)(const PathProbe& probe) = nullptr;

  /// Returns the entries of a detected directory that belong to the checkpoint, with its index
  /// file first. Only these are removed when it is replaced.
  std::vector<std::string> (*members)(const PathProbe& probe) = nullptr;

  /// Writes and syncs the files; the caller commits. The tree's kByRank nodes have their values
  /// inline. Throws kInvalid, naming the entry, if the format cannot represent it.
  void (*write)(Source& source, WriteTransaction& output, const FormatOptions& options) = nullptr;

  /// Like `write`, for a copy that differs only in its device tags. `retags` has the tensor ids of
  /// `open(probe)`. Without this, a remap goes through `write`.
  void (*retag)(const PathProbe& probe, const Retags& retags, WriteTransaction& output,
                const ProgressCallback& on_progress) = nullptr;

  /// If set, an entry of this name identifies a directory of this format, and `open` needs no other
  /// name. Such a directory, which may have thousands of files, is opened without being listed.
  std::string_view index_name{};
};

/// Returns the formats in detection order.
std::span<const Format> get_formats();

/// Returns the formats that are based on pickle.
std::vector<Format> get_torch_formats();

/// Returns null if no format matches.
const Format* detect_format(const PathProbe& probe);

/// Returns the writable format `name`. Throws kInvalid, listing the choices, if there is none.
const Format& find_output_format(std::string_view name);

/// Like open(), but does not count as a read of a Manager's step. A restore uses this, and calls
/// record_checkpoint_read() once it has succeeded.
std::unique_ptr<Source> open_unrecorded(const Path& path, Storage& storage);

/// Calls record_step_read() for the checkpoint `info`, which was opened at `path`.
void record_checkpoint_read(const Path& path, const SourceInfo& info);

/// Throws an error that names the actual type of a file that is not a checkpoint.
[[noreturn]] void throw_unknown_file(const PathProbe& probe);

}  // namespace ckpt
