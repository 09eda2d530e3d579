// The read pipeline. A format describes a read as a list of blocks, and the pipeline coalesces them
// into requests, shares them among ranks, checks them, decodes them and copies them to tensors.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "ckpt/state/source.h"
#include "ckpt/storage/storage.h"
#include "codec/digest.h"
#include "device/transfer_worker.h"

namespace ckpt {

/// The preferred size of a block, which fits a core's L2 cache.
inline constexpr int64_t kBlockReadBytes = 512 << 10;
/// The maximum size of a block, both as stored and decoded.
inline constexpr int64_t kMaxBlockReadBytes = StagingBuffer::kBytes / 2;

/// How many files a BlockStore keeps open. Each may use two of the usual 1024 descriptors.
inline constexpr size_t kMaxOpenFileCount = 128;

/// Describes elements that are not stored as a row-major, little-endian array.
struct ElementLayout {
  Dims strides;             ///< In bytes.
  int swap_width = 0;       ///< For big-endian data: the size of the words whose bytes to reverse.
  uint16_t sign_flips = 0;  ///< As in View.
};

/// A contiguous range of a file to read and check, and the destination of its elements.
struct BlockRead {
  int64_t file = 0;  ///< Identifies the file to the BlockStore.
  int64_t offset = 0;
  int64_t stored_size = 0;
  const std::string* name = nullptr;  ///< Of the tensor, for error messages.
  std::optional<Digest> digest{};     ///< Of the stored bytes.
  int64_t blob = -1;                  ///< For BlockStore::update_checksum().

  const View* destination = nullptr;  ///< Null to check the block only.
  TensorId tensor = 0;
  /// Without a `layout`, the block holds the row-major bytes of `box` from byte `begin` on. With
  /// one, it holds all of `box`.
  const Box* box = nullptr;
  int64_t begin = 0;
  const ElementLayout* layout = nullptr;
  int64_t decompressed_size = 0;  ///< Zero unless the block is compressed.
  /// If `stride` is not zero, only the first `size` bytes of each `stride` bytes are needed. Only
  /// for a block without a checksum.
  struct {
    int64_t size = 0;
    int64_t stride = 0;
  } rows{};
  bool is_shared = false;  ///< Other ranks may be reading the block too.

  [[nodiscard]] int64_t size() const { return is_compressed() ? decompressed_size : stored_size; }
  [[nodiscard]] int64_t end_offset() const { return offset + stored_size; }
  [[nodiscard]] bool is_compressed() const { return decompressed_size > 0; }
  /// The sort key for reading.
  [[nodiscard]] auto location() const { return std::tuple(file, offset, stored_size); }
};

/// The files of a checkpoint. Each function takes a block, which selects the file and names the
/// tensor in errors. Thread-safe.
class BlockStore {
 public:
  virtual ~BlockStore() = default;

  virtual StorageLimits get_limits() = 0;

  /// Estimates whether the page cache holds the `size` bytes at `offset`.
  virtual bool is_cached(const BlockRead& block, int64_t offset, int64_t size) = 0;

  /// Reads into `buffer` from `offset`. Throws if the file has fewer than `min_size` bytes there.
  virtual void read_range(const BlockRead& block, int64_t offset, std::span<std::byte> buffer,
                          int64_t min_size, Access access) = 0;

  /// Adds the block's stored `bytes` to a checksum that spans several blocks. Throws kDamaged if
  /// that checksum is complete and wrong.
  virtual void update_checksum(const BlockRead& /*block*/, const std::byte* /*bytes*/) {}

  /// `problem` continues a sentence whose subject is the file.
  [[noreturn]] virtual void throw_corrupt(const BlockRead& block,
                                          std::string_view problem) const = 0;

  /// Reads `block` into `bytes` again after a digest mismatch, since the first read may have been
  /// corrupted in transit. Throws kDamaged if the digest still does not match.
  void reread_block(const BlockRead& block, std::byte* bytes);
};

using BlockErrorHandler = std::function<void(const BlockRead& block, const Error& error)>;

/// Reads `blocks`: from the page cache if it holds them or they are shared, and otherwise by direct
/// I/O. Collective if `options.peers` is set. Corruption is passed to `on_corruption`, on any
/// thread, or is thrown if that is empty.
void read_blocks(std::vector<BlockRead> blocks, BlockStore& store, const ReadOptions& options,
                 const BlockErrorHandler& on_corruption = {});

/// Checks `blocks` on the calling thread, bypassing the page cache. Throws for corruption.
void check_on_disk(std::vector<BlockRead> blocks, BlockStore& store, TransferWorker& worker);

/// Decodes the checked `stored_bytes` of `block`, and starts copying its elements to its
/// destination.
void decode_block(const BlockRead& block, std::byte* stored_bytes, const BlockStore& store,
                  TransferWorker& worker);

}  // namespace ckpt
