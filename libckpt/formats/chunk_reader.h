#pragma once

#include <deque>
#include <vector>

#include "ckpt/state/source.h"
#include "formats/blobs.h"
#include "transfer/block_reader.h"

namespace ckpt {

/// One box of a tensor, as a strided view of a blob.
struct FileChunk {
  Box box;
  BlobId blob = -1;
  int64_t offset = 0;       ///< Of the first element, within the blob.
  Dims strides{};           ///< In bytes; empty for row-major.
  int swap_width = 0;       ///< As in ElementLayout.
  uint16_t sign_flips = 0;  ///< As in View.
};

/// Translates reads of chunks into blocks for the read pipeline.
class ChunkReader {
 public:
  /// Both arguments must outlive this.
  ChunkReader(Blobs& blobs, const ReadOptions& options) : blobs_(blobs), options_(options) {}

  /// Adds the elements of `read` that `chunk` holds. `chunk.strides` must be set. Both arguments
  /// must stay alive until read_chunks() returns.
  void add_chunk(const FileChunk& chunk, const Read& read);

  void read_chunks() { read_blocks(std::move(blocks_), blobs_, options_); }

 private:
  /// `block` has the file offset of the chunk's first element.
  void add_box(BlockRead block, const FileChunk& chunk, const Box& box);

  Blobs& blobs_;
  const ReadOptions& options_;
  std::vector<BlockRead> blocks_;
  std::deque<Box> boxes_;  // `blocks_` point into this and into `layouts_`.
  std::deque<ElementLayout> layouts_;
};

}  // namespace ckpt
