#include "formats/chunk_reader.h"

#include <algorithm>

namespace ckpt {
namespace {

// Copying a gap up to this size from the page cache is cheaper than another system call.
constexpr int64_t kMaxCachedGapBytes = 4096;

}  // namespace

void ChunkReader::add_chunk(const FileChunk& chunk, const Read& read) {
  const std::optional<Box> box = intersect(chunk.box, read.into.box);
  if (!box) return;
  const auto is_contiguous = [&](const Box& region) {
    return View{nullptr, region, chunk.strides, read.into.element_size, {}}.is_dense();
  };
  BlockRead block = blobs_.make_block_read(chunk.blob, read.name);
  block.offset += chunk.offset;
  block.destination = &read.into;
  block.tensor = read.tensor;
  block.box = &chunk.box;
  if (chunk.swap_width != 0 || chunk.sign_flips != 0 || !is_contiguous(chunk.box)) {
    block.layout = &layouts_.emplace_back(chunk.strides, chunk.swap_width, chunk.sign_flips);
  }
  // The ranks that read the other slices need these bytes too if the slices are interleaved, or if
  // one checksum covers them all.
  const auto overlaps_other_slices = [&] {
    return *box != chunk.box && (blobs_[chunk.blob].crc32 || !is_contiguous(*box));
  };
  block.is_shared = options_.shared && (read.replicated || overlaps_other_slices());
  add_box(block, chunk, *box);
}

void ChunkReader::add_box(BlockRead block, const FileChunk& chunk, const Box& box) {
  const int element_size = block.destination->element_size;
  int64_t begin = 0;                   // Of the first element, relative to the chunk.
  int64_t stored_size = element_size;  // From the first element to the end of the last.
  int outer_dim = -1;                  // The dimension with the largest stride.
  for (int d = 0; d < std::ssize(box.shape); ++d) {
    begin += (box.offset[d] - chunk.box.offset[d]) * chunk.strides[d];
    stored_size += (box.shape[d] - 1) * chunk.strides[d];
    if (box.shape[d] > 1 && (outer_dim < 0 || chunk.strides[d] > chunk.strides[outer_dim])) {
      outer_dim = d;
    }
  }
  const int64_t decoded_size = count_elements(box.shape) * element_size;
  if (block.layout == nullptr && stored_size == decoded_size) {
    const int64_t chunk_offset = block.offset;
    for (block.begin = begin; block.begin < begin + stored_size; block.begin += kBlockReadBytes) {
      block.offset = chunk_offset + block.begin;
      block.stored_size = std::min(kBlockReadBytes, begin + stored_size - block.begin);
      blocks_.push_back(block);
    }
    return;
  }

  // Strides that repeat elements make the decoded size the larger one.
  const int64_t size = std::max(stored_size, decoded_size);
  // A transposition is faster with more rows at a time.
  const int64_t max_size = block.layout != nullptr ? kMaxBlockReadBytes : kBlockReadBytes;
  if (size > max_size) {
    const int64_t row_count = box.shape[outer_dim];
    const int64_t step = std::clamp<int64_t>(max_size / (size / row_count), 1, row_count - 1);
    const int64_t end = box.offset[outer_dim] + row_count;
    for (int64_t row = box.offset[outer_dim]; row < end; row += step) {
      add_box(block, chunk, slice_dimension(box, outer_dim, row, std::min(row + step, end)));
    }
    return;
  }

  block.offset += begin;
  block.stored_size = stored_size;
  if (block.layout != nullptr) {
    block.box = &boxes_.emplace_back(box);
  } else {
    block.begin = begin;
  }
  if (outer_dim >= 0 && !blobs_[chunk.blob].crc32) {
    const int64_t stride = chunk.strides[outer_dim];
    const int64_t row_size = stored_size - (box.shape[outer_dim] - 1) * stride;
    if (stride - row_size > kMaxCachedGapBytes) block.rows = {row_size, stride};
  }
  blocks_.push_back(block);
}

}  // namespace ckpt
