#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace ckpt {

/// XXH3-128 with seed 0. It detects accidental corruption, but is not cryptographic.
struct Digest {
  uint64_t low = 0;
  uint64_t high = 0;

  bool operator==(const Digest&) const = default;
  bool operator<(const Digest& other) const {
    return low != other.low ? low < other.low : high < other.high;
  }
};

Digest compute_digest(const void* data, size_t size);

inline Digest compute_digest(std::string_view bytes) {
  return compute_digest(bytes.data(), bytes.size());
}

}  // namespace ckpt
