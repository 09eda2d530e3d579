#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "ckpt/storage/storage.h"
#include "formats/pickle/parse_error.h"

namespace ckpt::pickle {

/// The maximum size of one pickle. Tensor data is stored outside pickles.
inline constexpr int64_t kMaxBytes = 1 << 30;

/// A sequential byte reader that reads from the file on demand.
class Input {
 public:
  explicit Input(std::string bytes) : size_(std::ssize(bytes)), bytes_(std::move(bytes)) {}

  /// Reads `size` bytes at `offset` in `file`, which must outlive this object.
  Input(ReadableFile& file, int64_t offset, int64_t size)
      : file_(&file), offset_(offset), size_(size) {}

  /// Consumes `count` bytes. The result is valid until the next read.
  std::string_view read(uint64_t count) {
    if (count > bytes_.size() - position_) fetch(count);
    position_ += count;
    return std::string_view(bytes_).substr(position_ - count, count);
  }

  /// Consumes an unsigned little-endian integer of `width` bytes, at most 8.
  uint64_t read_integer(size_t width);

  /// Consumes a line and returns it without the newline. The result is valid until the next read.
  std::string_view read_line();

  /// `position` must not exceed position().
  void rewind_to(size_t position) { position_ = position; }

  [[nodiscard]] size_t position() const { return position_; }
  [[nodiscard]] std::string_view consumed() const {
    return std::string_view(bytes_).substr(0, position_);
  }

 private:
  void fetch(uint64_t count);

  ReadableFile* file_ = nullptr;
  int64_t offset_ = 0;
  int64_t size_;
  std::string bytes_;
  size_t position_ = 0;
};

}  // namespace ckpt::pickle
