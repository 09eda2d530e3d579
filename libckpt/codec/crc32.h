#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <utility>
#include <vector>

namespace ckpt {

/// Returns the CRC32 that zip and gzip use. `previous_crc` is the CRC of the preceding bytes.
uint32_t compute_crc32(std::span<const std::byte> bytes, uint32_t previous_crc = 0);

/// The CRC32 of `size` bytes whose ranges are added in any order, and may overlap. Thread-safe.
class PiecewiseCrc {
 public:
  using Range = std::pair<int64_t, int64_t>;

  explicit PiecewiseCrc(int64_t size) : size_(size) {}

  void add(int64_t offset, std::span<const std::byte> bytes);

  /// Returns the ranges within [begin, end) that have not been added.
  [[nodiscard]] std::vector<Range> find_gaps(int64_t begin, int64_t end) const;

  /// Returns nullopt until all bytes have been added.
  [[nodiscard]] std::optional<uint32_t> get_value() const;

 private:
  struct Run {
    int64_t end = 0;
    uint32_t crc = 0;
  };

  [[nodiscard]] std::vector<Range> find_gaps_locked(int64_t begin, int64_t end) const;
  void merge_with_next(std::map<int64_t, Run>::iterator run);

  int64_t size_;
  mutable std::mutex mutex_;
  std::map<int64_t, Run> runs_;  // By start offset. No two are adjacent.
};

}  // namespace ckpt
