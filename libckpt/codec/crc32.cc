#include "codec/crc32.h"

#include <libdeflate.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <cstring>

namespace ckpt {
namespace {

#ifdef __x86_64__
// The CRC32 polynomial divides x^300 + x^155 + x^117 + x^89 + 1, and hence also that polynomial in
// x^256. So the CRC of a message is unchanged if one of its 256-bit words is cleared and XORed into
// the words 145, 183, 211 and 300 after it. This "Chorba" method (Russell, 2024) reduces a message
// to its last 300 words without the carry-less multiplications that limit libdeflate's speed.
using Word = uint32_t __attribute__((vector_size(32)));
constexpr size_t kWindowWords = 300;
constexpr size_t kWindowBytes = kWindowWords * sizeof(Word);
using Window = std::array<Word, kWindowWords>;

// Replaces the words [begin, end) of `window` with those of the next kWindowBytes of the message,
// at `bytes`, XORed with the words that precede them by 300 and by each of `distances`. A negative
// distance refers to the previous window.
template <int... distances>
[[gnu::target("avx2")]] void fold_words(Window& window, const std::byte* bytes, int begin,
                                        int end) {
#pragma GCC unroll 4
  for (int index = begin; index < end; ++index) {
    Word word;
    std::memcpy(&word, bytes + index * sizeof(Word), sizeof(Word));
    window[index] ^= (word ^ ... ^ window[index - distances]);
  }
}

// `bytes` is a whole number of windows, at least two.
[[gnu::target("avx2")]] uint32_t compute_crc32_avx2(std::span<const std::byte> bytes,
                                                    uint32_t previous_crc) {
  // In the window, word i - 145 of the previous window is at i + 155, and so on.
  Window window{};
  window[0][0] = ~previous_crc;
  for (; bytes.size() > kWindowBytes; bytes = bytes.subspan(kWindowBytes)) {
    fold_words<-155, -117, -89>(window, bytes.data(), 0, 145);
    fold_words<145, -117, -89>(window, bytes.data(), 145, 183);
    fold_words<145, 183, -89>(window, bytes.data(), 183, 211);
    fold_words<145, 183, 211>(window, bytes.data(), 211, 300);
  }
  // The words of the last window are not cleared, so they are not XORed into each other.
  fold_words<-155, -117, -89>(window, bytes.data(), 0, 145);
  fold_words<-117, -89>(window, bytes.data(), 145, 183);
  fold_words<-89>(window, bytes.data(), 183, 211);
  fold_words<>(window, bytes.data(), 211, 300);
  return libdeflate_crc32(~uint32_t{0}, window.data(), kWindowBytes);
}
#endif

}  // namespace

uint32_t compute_crc32(std::span<const std::byte> bytes, uint32_t previous_crc) {
#ifdef __x86_64__
  if (bytes.size() >= 3 * kWindowBytes && __builtin_cpu_supports("avx2")) {
    const size_t size = bytes.size() - bytes.size() % kWindowBytes;
    previous_crc = compute_crc32_avx2(bytes.first(size), previous_crc);
    bytes = bytes.subspan(size);
  }
#endif
  return bytes.empty() ? previous_crc : libdeflate_crc32(previous_crc, bytes.data(), bytes.size());
}

void PiecewiseCrc::add(int64_t offset, std::span<const std::byte> bytes) {
  for (std::vector<Range> gaps; !(gaps = find_gaps(offset, offset + std::ssize(bytes))).empty();) {
    for (const auto& [begin, end] : gaps) {
      const uint32_t crc = compute_crc32(bytes.subspan(begin - offset, end - begin));
      const std::lock_guard guard(mutex_);
      // Another thread may have added part of the range in the meantime.
      if (find_gaps_locked(begin, end) != std::vector<Range>{{begin, end}}) continue;
      const auto run = runs_.emplace(begin, Run{end, crc}).first;
      merge_with_next(run);
      if (run != runs_.begin()) merge_with_next(std::prev(run));
    }
  }
}

void PiecewiseCrc::merge_with_next(std::map<int64_t, Run>::iterator run) {
  const auto next = std::next(run);
  if (next == runs_.end() || next->first != run->second.end) return;
  const auto [end, crc] = next->second;
  run->second = {end,
                 static_cast<uint32_t>(crc32_combine(run->second.crc, crc, end - next->first))};
  runs_.erase(next);
}

std::vector<PiecewiseCrc::Range> PiecewiseCrc::find_gaps(int64_t begin, int64_t end) const {
  const std::lock_guard guard(mutex_);
  return find_gaps_locked(begin, end);
}

std::vector<PiecewiseCrc::Range> PiecewiseCrc::find_gaps_locked(int64_t begin, int64_t end) const {
  std::vector<Range> gaps;
  auto run = runs_.upper_bound(begin);
  if (run != runs_.begin()) begin = std::max(begin, std::prev(run)->second.end);
  for (; run != runs_.end() && run->first < end; begin = run++->second.end) {
    gaps.emplace_back(begin, run->first);
  }
  if (begin < end) gaps.emplace_back(begin, end);
  return gaps;
}

std::optional<uint32_t> PiecewiseCrc::get_value() const {
  const std::lock_guard guard(mutex_);
  if (size_ == 0) return 0;
  const auto first_run = runs_.find(0);
  if (first_run == runs_.end() || first_run->second.end != size_) return std::nullopt;
  return first_run->second.crc;
}

}  // namespace ckpt
