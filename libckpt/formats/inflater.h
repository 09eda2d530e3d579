#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "ckpt/storage/storage.h"

namespace ckpt {

/// Random access to a raw deflate stream, in bounded memory. A read is fast if it starts at or
/// shortly before the end of the previous one. Thread-safe.
class Inflater {
 public:
  /// The stream is `size` bytes at `offset` of the file, whose storage has `limits`.
  Inflater(std::shared_ptr<ReadableFile> file, int64_t offset, int64_t size,
           const StorageLimits& limits);
  ~Inflater();

  /// Returns false if the stream is malformed or truncated.
  [[nodiscard]] bool read(int64_t offset, std::span<std::byte> buffer);

 private:
  struct Cursor;

  std::span<std::byte> read_input(int64_t offset);
  bool inflate_next(std::span<std::byte> buffer);

  std::shared_ptr<ReadableFile> file_;
  int64_t offset_;
  int64_t size_;
  std::mutex mutex_;
  std::vector<std::byte> input_;
  int64_t input_begin_ = 0;  // `input_` holds this range of the stream.
  int64_t input_end_ = 0;
  std::unique_ptr<Cursor> cursor_;
  std::deque<Cursor> snapshots_;  // Earlier states of the cursor, oldest first.
};

}  // namespace ckpt
