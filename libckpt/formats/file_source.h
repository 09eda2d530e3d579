#pragma once

#include <deque>
#include <mutex>

#include "ckpt/state/source.h"
#include "formats/blobs.h"
#include "formats/chunk_reader.h"
#include "formats/format.h"
#include "formats/nodes.h"
#include "formats/ranges.h"

namespace ckpt {

inline constexpr size_t kMaxDimensions = 64;

/// The total tensor size is limited to kMaxExpansion times the file size plus kExpansionAllowance.
/// Without a limit, compression and views that repeat elements let a small file describe any size.
inline constexpr int64_t kMaxExpansion = 1100;
inline constexpr int64_t kExpansionAllowance = int64_t{16} << 30;

/// A checkpoint whose tensors are views of ranges of files. A parser adds blobs and tensors, and
/// then calls finish(). This class validates all arguments, so they may come from untrusted input.
class FileSource : public InlineSource {
 public:
  /// A request to fill the part of `read->into` that lies in `box` from a flat tensor, whose
  /// elements from `begin` on are those of `box` in row-major order. `read->tensor` is not used.
  struct RangeRead {
    const Read* read = nullptr;
    Box box;
    TensorId tensor = 0;
    int64_t begin = 0;
  };

  /// If `probe` describes a file, that file gets id 0.
  FileSource(const PathProbe& probe, std::string_view format, int version = 1);

  [[nodiscard]] Blobs& blobs() { return blobs_; }

  /// Throws kDamaged unless the chunks cover the tensor exactly once, each inside its blob. A chunk
  /// with no blob is completed by locate(). Empty `info.devices` means the host.
  TensorId add_tensor(TensorInfo info, std::vector<FileChunk> chunks, const std::string& name);

  /// Adds the tensors of `part`, whose ids there are [0, count). Returns the id here of the first.
  TensorId adopt(std::unique_ptr<Source> part, int64_t count);

  [[nodiscard]] int64_t tensor_count() const { return std::ssize(tensors_); }

  /// Whether the tensor is a vector in one chunk, as a RangeRead requires.
  [[nodiscard]] bool is_flat(TensorId id) const;

  /// Performs both kinds of request in one read. The checksums of `range_reads` are never deferred.
  void read(std::span<const Read> reads, std::span<const RangeRead> range_reads,
            const ReadOptions& options);

  /// Valid only before finish().
  [[nodiscard]] TensorInfo& edit_tensor(TensorId id) { return tensors_.at(id).info; }

  /// Sets the tree, whose kByRank values must be inline, and infers the tensors' missing roles.
  void finish(Node tree, int ranks = 1);

  [[nodiscard]] const SourceInfo& info() const override { return info_; }
  [[nodiscard]] const Node& tree() const override { return tree_; }
  [[nodiscard]] const TensorInfo& tensor(TensorId id) const override;
  [[nodiscard]] int64_t chunk_count(TensorId id) const override;
  void read(std::span<const Read> reads, const ReadOptions& options) override;
  std::vector<Error> verify(const ProgressCallback& on_progress) override;
  [[nodiscard]] bool has_checksums() const override;
  void defer_checksums() override;

 protected:
  /// Sets all fields but `box` of a chunk that was added with no blob, when it is first needed.
  /// `index` is its index in the tensor's chunks. Runs on one thread at a time.
  virtual void locate(TensorId id, size_t index, FileChunk& chunk);

  [[noreturn]] void throw_tensor_error(const std::string& name, std::string_view problem) const;

 private:
  struct TensorEntry {
    TensorInfo info;
    std::vector<FileChunk> chunks;
    Source* part = nullptr;  // Of an adopted tensor.
    TensorId id_in_part = 0;
  };

  void check_chunk(FileChunk& chunk, int element_size, const std::string& name) const;
  const FileChunk& get_located_chunk(TensorId id, size_t index, const std::string& name);
  [[nodiscard]] std::string compute_id() const;

  SourceInfo info_;
  Node tree_;
  Blobs blobs_;
  std::deque<TensorEntry> tensors_;
  std::vector<std::unique_ptr<Source>> parts_;
  std::mutex locate_mutex_;
  std::mutex remainder_mutex_;
  bool defers_checksums_ = false;
};

/// Returns true if the tensor's dimension count, element size and byte size are within the limits.
bool is_valid_shape(const TensorInfo& info);

}  // namespace ckpt
