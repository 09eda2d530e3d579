#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

namespace ckpt {

/// Transposes a square of words whose rows are 16 bytes long, in vector registers.
template <class Word>
class Square {
 public:
  static constexpr int64_t kSide = 16 / sizeof(Word);

  static void transpose(std::byte* destination, int64_t destination_pitch, const std::byte* source,
                        int64_t source_pitch) {
    transpose(destination, destination_pitch, source, source_pitch,
              std::make_integer_sequence<int64_t, kSide>());
  }

 private:
  using Row [[gnu::vector_size(16)]] = Word;

  // Each round interleaves the upper rows with the lower ones.
  template <int64_t... I>
  static void transpose(std::byte* destination, int64_t destination_pitch, const std::byte* source,
                        int64_t source_pitch, std::integer_sequence<int64_t, I...> /*columns*/) {
    constexpr int64_t kHalf = kSide / 2;
    Row rows[kSide];
    (std::memcpy(&rows[I], source + I * source_pitch, sizeof(Row)), ...);
#pragma GCC unroll 4
    for (int64_t width = 1; width < kSide; width *= 2) {
      Row next[kSide];
#pragma GCC unroll 8
      for (int64_t i = 0; i < kHalf; ++i) {
        const Row upper = rows[i];
        const Row lower = rows[i + kHalf];
        next[2 * i] = Row{(I % 2 == 0 ? upper[I / 2] : lower[I / 2])...};
        next[2 * i + 1] = Row{(I % 2 == 0 ? upper[kHalf + I / 2] : lower[kHalf + I / 2])...};
      }
      ((rows[I] = next[I]), ...);
    }
    (std::memcpy(destination + I * destination_pitch, &rows[I], sizeof(Row)), ...);
  }
};

}  // namespace ckpt
