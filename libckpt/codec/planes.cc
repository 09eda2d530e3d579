#include "codec/planes.h"

#define ZSTD_STATIC_LINKING_ONLY  // For ZSTD_c_literalCompressionMode.
#include <zstd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <memory>

namespace ckpt {
namespace {

constexpr int kMaxPlanes = 8;
constexpr size_t kMinCompressedBlockBytes = 512;

using Sizes = std::array<uint32_t, kMaxPlanes>;
using Planes = std::array<const std::byte*, kMaxPlanes>;

// The rotation moves a float's sign out of the top byte, which then holds all exponent bits.
template <class Word>
void split_planes(const std::byte* __restrict block, size_t count, std::byte* __restrict planes) {
  for (size_t i = 0; i < count; ++i) {
    Word word;
    std::memcpy(&word, block + i * sizeof word, sizeof word);
    if (sizeof word > 1) word = std::rotl(word, 1);
    for (size_t plane = 0; plane < sizeof word; ++plane) {
      planes[plane * count + i] = static_cast<std::byte>(word >> 8 * plane);
    }
  }
}

template <class Word>
void join_planes(const Planes planes, size_t count, std::byte* __restrict block) {
  for (size_t i = 0; i < count; ++i) {
    Word word = 0;
    for (size_t plane = 0; plane < sizeof word; ++plane) {
      word |= static_cast<Word>(planes[plane][i]) << 8 * plane;
    }
    if (sizeof word > 1) word = std::rotr(word, 1);
    std::memcpy(block + i * sizeof word, &word, sizeof word);
  }
}

// Indexed by the base-2 logarithm of the number of planes.
constexpr std::array kSplitFunctions{split_planes<uint8_t>, split_planes<uint16_t>,
                                     split_planes<uint32_t>, split_planes<uint64_t>};
constexpr std::array kJoinFunctions{join_planes<uint8_t>, join_planes<uint16_t>,
                                    join_planes<uint32_t>, join_planes<uint64_t>};

// Planes have few repeats but a skewed alphabet, so these parameters select a sparse match
// search, which still finds long runs, and Huffman coding of the literals.
ZSTD_CCtx* make_compressor() {
  ZSTD_CCtx* context = ZSTD_createCCtx();
  if (context == nullptr) throw std::bad_alloc();
  ZSTD_CCtx_setParameter(context, ZSTD_c_compressionLevel, -1000);
  ZSTD_CCtx_setParameter(context, ZSTD_c_minMatch, 7);
  ZSTD_CCtx_setParameter(context, ZSTD_c_hashLog, 8);
  ZSTD_CCtx_setParameter(context, ZSTD_c_literalCompressionMode, ZSTD_ps_enable);
  return context;
}

ZSTD_CCtx* get_compressor() {
  thread_local const std::unique_ptr<ZSTD_CCtx, decltype(&ZSTD_freeCCtx)> context(make_compressor(),
                                                                                  ZSTD_freeCCtx);
  return context.get();
}

ZSTD_DCtx* get_decompressor() {
  thread_local const std::unique_ptr<ZSTD_DCtx, decltype(&ZSTD_freeDCtx)> context(ZSTD_createDCtx(),
                                                                                  ZSTD_freeDCtx);
  if (!context) throw std::bad_alloc();
  return context.get();
}

}  // namespace

size_t compress_planes(std::span<const std::byte> block, int element_size, std::byte* output,
                       std::byte* scratch) {
  if (block.size() < kMinCompressedBlockBytes) return 0;
  const unsigned planes = std::min(element_size, kMaxPlanes);
  const size_t count = block.size() / planes;
  kSplitFunctions[std::countr_zero(planes)](block.data(), count, scratch);

  Sizes sizes{};
  size_t output_size = planes * sizeof(uint32_t);
  for (unsigned plane = 0; plane < planes; ++plane) {
    const std::byte* bytes = scratch + plane * count;
    // A plane that shrinks by less than 1/32 is stored raw, which saves decompression time.
    const size_t capacity = std::min(count - count / 32, block.size() - output_size - 1);
    size_t size = ZSTD_compress2(get_compressor(), output + output_size, capacity, bytes, count);
    if (ZSTD_isError(size) != 0) {
      if (output_size + count >= block.size()) return 0;
      std::memcpy(output + output_size, bytes, size = count);
    }
    output_size += sizes[plane] = size;
  }
  std::memcpy(output, sizes.data(), planes * sizeof(uint32_t));
  return output_size;
}

bool decompress_planes(std::span<const std::byte> stored, int element_size,
                       std::span<std::byte> block, std::byte* scratch) {
  const unsigned planes = std::min(element_size, kMaxPlanes);
  const size_t count = block.size() / planes;
  Sizes sizes{};
  if (stored.size() < planes * sizeof(uint32_t)) return false;
  std::memcpy(sizes.data(), stored.data(), planes * sizeof(uint32_t));
  stored = stored.subspan(planes * sizeof(uint32_t));

  Planes sources{};
  for (unsigned plane = 0; plane < planes; stored = stored.subspan(sizes[plane++])) {
    if (sizes[plane] > stored.size()) return false;
    sources[plane] = stored.data();
    if (sizes[plane] == count) continue;
    std::byte* bytes = scratch + plane * count;
    if (ZSTD_decompressDCtx(get_decompressor(), bytes, count, stored.data(), sizes[plane]) !=
        count) {
      return false;
    }
    sources[plane] = bytes;
  }
  kJoinFunctions[std::countr_zero(planes)](sources, count, block.data());
  return stored.empty();
}

}  // namespace ckpt
