#include "tensor/strided_copy.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "tensor/copy_loops.h"
#include "tensor/transpose.h"

namespace ckpt {
namespace {

constexpr int64_t kTileSide = 32;

// Copies a rectangle of runs tile by tile, so that a transpose uses all of each cache line.
// kRun is `run` as a compile-time constant, or 0 for any size.
template <int kRun>
void copy_tiles(std::byte* destination, const std::byte* source, Loop rows, Loop columns,
                int64_t run) {
  const int64_t width = rows.source_stride < columns.source_stride ? kTileSide : columns.count;
  for (int64_t top = 0; top < rows.count; top += kTileSide) {
    for (int64_t left = 0; left < columns.count; left += width) {
      const int64_t right = std::min(left + width, columns.count);
      for (int64_t row = top; row < std::min(top + kTileSide, rows.count); ++row) {
        for (int64_t column = left; column < right; ++column) {
          std::memcpy(
              destination + row * rows.destination_stride + column * columns.destination_stride,
              source + row * rows.source_stride + column * columns.source_stride,
              kRun != 0 ? kRun : run);
        }
      }
    }
  }
}

// The hardware prefetcher does not follow short rows with a large pitch.
void prefetch_rows(const std::byte* data, int64_t rows, int64_t pitch, int64_t size) {
  constexpr int64_t kLineBytes = 64;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t offset = 0; offset < size + kLineBytes - 1; offset += kLineBytes)
      __builtin_prefetch(data + row * pitch + offset);
  }
}

// copy_tiles() for runs of one word. A transposition uses vector registers, except at the edges.
template <class Word>
void copy_words(std::byte* destination, const std::byte* source, Loop rows, Loop columns,
                int64_t run) {
  constexpr int64_t kWordBytes = sizeof(Word);
  constexpr int64_t kSide = Square<Word>::kSide;
  if (rows.source_stride != kWordBytes || columns.destination_stride != kWordBytes) {
    return copy_tiles<kWordBytes>(destination, source, rows, columns, run);
  }
  const auto get_destination = [&](int64_t row, int64_t column) {
    return destination + row * rows.destination_stride + column * kWordBytes;
  };
  const auto get_source = [&](int64_t row, int64_t column) {
    return source + row * kWordBytes + column * columns.source_stride;
  };
  const int64_t height = rows.count / kSide * kSide;
  const int64_t width = columns.count / kSide * kSide;
  const auto prefetch_tile = [&](int64_t top, int64_t left) {
    if (top >= height) return;
    const int64_t row_count = std::min(kTileSide, rows.count - top);
    const int64_t column_count = std::min(kTileSide, columns.count - left);
    prefetch_rows(get_destination(top, left), row_count, rows.destination_stride,
                  column_count * kWordBytes);
    prefetch_rows(get_source(top, left), column_count, columns.source_stride,
                  row_count * kWordBytes);
  };
  for (int64_t top = 0; top < height; top += kTileSide) {
    for (int64_t left = 0; left < width; left += kTileSide) {
      left + kTileSide < width ? prefetch_tile(top, left + kTileSide)
                               : prefetch_tile(top + kTileSide, 0);
      for (int64_t row = top; row < std::min(top + kTileSide, height); row += kSide) {
        for (int64_t column = left; column < std::min(left + kTileSide, width); column += kSide) {
          Square<Word>::transpose(get_destination(row, column), rows.destination_stride,
                                  get_source(row, column), columns.source_stride);
        }
      }
    }
  }
  const auto copy_edge = [&](int64_t top, int64_t left, int64_t row_count, int64_t column_count) {
    if (row_count == 0 || column_count == 0) return;
    copy_tiles<kWordBytes>(get_destination(top, left), get_source(top, left),
                           {row_count, rows.destination_stride, kWordBytes},
                           {column_count, kWordBytes, columns.source_stride}, run);
  };
  copy_edge(0, width, height, columns.count - width);
  copy_edge(height, 0, rows.count - height, columns.count);
}

template <class Word>
void swap_words(std::span<std::byte> bytes) {
  for (size_t offset = 0; offset < bytes.size(); offset += sizeof(Word)) {
    Word word;
    std::memcpy(&word, &bytes[offset], sizeof(Word));
    word = std::byteswap(word);
    std::memcpy(&bytes[offset], &word, sizeof(Word));
  }
}

}  // namespace

void swap_bytes(std::span<std::byte> bytes, int word_size) {
  if (word_size == 2) swap_words<uint16_t>(bytes);
  if (word_size == 4) swap_words<uint32_t>(bytes);
  if (word_size == 8) swap_words<uint64_t>(bytes);
}

void flip_signs(std::span<std::byte> bytes, int element_size, uint16_t sign_flips) {
  for (int byte = 0; sign_flips >> byte != 0; ++byte) {
    if ((sign_flips >> byte & 1) == 0) continue;
    for (size_t offset = byte; offset < bytes.size(); offset += element_size) {
      bytes[offset] ^= std::byte{0x80};
    }
  }
}

void copy_strided(const View& destination, const View& source) {
  CopyLoops copy_loops(destination, source);
  const Loop columns = copy_loops.pop();
  // The row loop is the one with the smallest source stride.
  const auto row_loop = std::ranges::min_element(copy_loops.loops, {}, &Loop::source_stride);
  if (row_loop != copy_loops.loops.end())
    std::rotate(row_loop, row_loop + 1, copy_loops.loops.end());
  const Loop rows = copy_loops.pop();
  const auto copy_rectangle = copy_loops.run == 1   ? copy_words<uint8_t>
                              : copy_loops.run == 2 ? copy_words<uint16_t>
                              : copy_loops.run == 4 ? copy_words<uint32_t>
                              : copy_loops.run == 8 ? copy_words<uint64_t>
                                                    : copy_tiles<0>;
  copy_loops.for_each(destination.data, source.data,
                      [&](std::byte* tile_destination, const std::byte* tile_source) {
                        copy_rectangle(tile_destination, tile_source, rows, columns,
                                       copy_loops.run);
                      });
}

}  // namespace ckpt
