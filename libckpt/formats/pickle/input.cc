#include "formats/pickle/input.h"

#include <algorithm>

namespace ckpt::pickle {

uint64_t Input::read_integer(size_t width) {
  uint64_t value = 0;
  std::ranges::copy(read(width), reinterpret_cast<char*>(&value));
  return value;
}

std::string_view Input::read_line() {
  size_t end = 0;
  while ((end = bytes_.find('\n', position_)) == std::string::npos)
    fetch(bytes_.size() - position_ + 1);
  const std::string_view text = read(end + 1 - position_);
  return text.substr(0, text.size() - 1);
}

void Input::fetch(uint64_t count) {
  constexpr const char* kTruncated = "is truncated in the middle of a pickle";
  if (count > size_ - position_) throw ParseError(ErrorCode::kDamaged, kTruncated);
  if (position_ + count > kMaxBytes) {
    throw_parse_error(ErrorCode::kInvalid, "has a pickle of more than {} MiB, which is the limit",
                      kMaxBytes >> 20);
  }
  const size_t buffered_bytes = bytes_.size();
  const size_t read_ahead_bytes =
      std::min<size_t>({2 * buffered_bytes + 4096, static_cast<size_t>(size_), kMaxBytes});
  bytes_.resize(std::max(position_ + count, read_ahead_bytes));
  const auto destination = std::as_writable_bytes(std::span(bytes_).subspan(buffered_bytes));
  if (file_->read(offset_ + static_cast<int64_t>(buffered_bytes), destination, Access::kCached) <
      std::ssize(destination)) {
    throw ParseError(ErrorCode::kDamaged, kTruncated);
  }
}

}  // namespace ckpt::pickle
