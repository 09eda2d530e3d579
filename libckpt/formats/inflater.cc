#include "formats/inflater.h"

#include <zlib.h>

#include <algorithm>
#include <new>
#include <utility>

#include "transfer/limits.h"

namespace ckpt {
namespace {

constexpr int64_t kInputBytes = 64 << 10;
constexpr int64_t kRemoteInputBytes = 4 << 20;
constexpr int64_t kSnapshotIntervalBytes = 1 << 20;
constexpr size_t kMaxSnapshotCount = 64;  // Each takes 40 kB.

}  // namespace

struct Inflater::Cursor {
  Cursor() {
    if (inflateInit2(&stream, -MAX_WBITS) != Z_OK) throw std::bad_alloc();
  }
  Cursor(const Cursor& other) {
    if (inflateCopy(&stream, const_cast<z_stream*>(&other.stream)) != Z_OK) throw std::bad_alloc();
    stream.avail_in = 0;
  }
  Cursor& operator=(const Cursor&) = delete;
  ~Cursor() { inflateEnd(&stream); }

  [[nodiscard]] int64_t position() const { return static_cast<int64_t>(stream.total_out); }

  z_stream stream{};
};

Inflater::Inflater(std::shared_ptr<ReadableFile> file, int64_t offset, int64_t size,
                   const StorageLimits& limits)
    : file_(std::move(file)),
      offset_(offset),
      size_(size),
      input_(std::min(size, is_latency_bound(limits) ? kRemoteInputBytes : kInputBytes)) {}

Inflater::~Inflater() = default;

bool Inflater::read(int64_t offset, std::span<std::byte> buffer) {
  const std::lock_guard guard(mutex_);
  if (cursor_ && cursor_->position() > offset) cursor_.reset();
  const Cursor* nearest = cursor_.get();
  for (const Cursor& snapshot : snapshots_) {
    if (snapshot.position() > offset) continue;
    if (nearest == nullptr || snapshot.position() > nearest->position()) nearest = &snapshot;
  }
  if (nearest == nullptr) {
    cursor_ = std::make_unique<Cursor>();
  } else if (nearest != cursor_.get()) {
    cursor_ = std::make_unique<Cursor>(*nearest);
  }
  std::vector<std::byte> skipped(std::min(offset - cursor_->position(), kInputBytes));
  bool is_valid = true;
  while (is_valid && cursor_->position() < offset) {
    is_valid =
        inflate_next(std::span(skipped).first(std::min(offset - cursor_->position(), kInputBytes)));
  }
  if (is_valid && inflate_next(buffer)) return true;
  cursor_.reset();
  return false;
}

// Returns bytes of the stream from `offset` on, and none at its end.
std::span<std::byte> Inflater::read_input(int64_t offset) {
  if (offset < input_begin_ || offset >= input_end_) {
    input_begin_ = input_end_ = offset;
    const auto input = std::span(input_).first(std::min(size_ - offset, std::ssize(input_)));
    input_end_ += file_->read(offset_ + offset, input, Access::kCached);
  }
  return std::span(input_).subspan(offset - input_begin_, input_end_ - offset);
}

bool Inflater::inflate_next(std::span<std::byte> buffer) {
  z_stream& stream = cursor_->stream;
  while (!buffer.empty()) {
    if (stream.avail_in == 0) {
      const std::span<std::byte> input = read_input(static_cast<int64_t>(stream.total_in));
      stream.avail_in = input.size();
      stream.next_in = reinterpret_cast<Bytef*>(input.data());
    }
    const int64_t begin = cursor_->position();
    stream.next_out = reinterpret_cast<Bytef*>(buffer.data());
    stream.avail_out =
        std::min(std::ssize(buffer), kSnapshotIntervalBytes - begin % kSnapshotIntervalBytes);
    const int status = inflate(&stream, Z_NO_FLUSH);
    const int64_t end = cursor_->position();
    buffer = buffer.subspan(end - begin);
    if (status != Z_OK) return status == Z_STREAM_END && buffer.empty();
    if (end % kSnapshotIntervalBytes == 0 &&
        std::ranges::count(snapshots_, end, &Cursor::position) == 0) {
      if (snapshots_.size() == kMaxSnapshotCount) snapshots_.pop_front();
      snapshots_.push_back(*cursor_);
    }
  }
  return true;
}

}  // namespace ckpt
