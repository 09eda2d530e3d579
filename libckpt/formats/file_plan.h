#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "ckpt/state/source.h"
#include "ckpt/storage/storage.h"

namespace ckpt {

/// The contents of a file as a sequence of segments, laid out before any tensor is read.
class FilePlan {
 public:
  /// Fills `buffer` with a segment's bytes from `offset` on. Called from several threads.
  using Producer = std::function<void(int64_t offset, std::span<std::byte> buffer)>;

  /// The offset of the next segment.
  [[nodiscard]] int64_t size() const { return size_; }

  /// Each of these appends a segment and returns its index. add_tensor() appends the elements of
  /// `box`, by default all of the tensor, in row-major order.
  size_t add_bytes(std::string bytes);
  size_t add_tensor(const Source& source, TensorId id, std::string name,
                    std::optional<Box> box = {});
  size_t add_produced(int64_t size, Producer producer);

  /// Replaces the four bytes at `offset` with the CRC32 of `segment`. `offset` must be greater than
  /// the offsets in that segment and those of earlier calls.
  void put_crc(int64_t offset, size_t segment) { crc_fields_.push_back({offset, segment}); }

  /// Writes all segments through the write pipeline, and then syncs and closes the file.
  void write(WritableFile& file, Source& source, const ProgressCallback& on_progress) const;

 private:
  struct Segment {
    int64_t size = 0;
    Producer producer{};  // Empty for a tensor.
    TensorId tensor = 0;
    Box box{};
    std::string name{};
    int64_t offset = 0;

    [[nodiscard]] int64_t end_offset() const { return offset + size; }
  };

  struct CrcField {
    int64_t offset = 0;
    size_t segment = 0;
  };

  size_t add_segment(Segment segment);

  /// Returns the segments that overlap bytes [begin, end) of the file.
  [[nodiscard]] std::span<const Segment> find_segments(int64_t begin, int64_t end) const;

  /// Fills `buffer` with the file's bytes from `begin` on. May overwrite up to one element before
  /// and after `buffer`.
  void read_range(Source& source, int64_t begin, std::span<std::byte> buffer) const;

  std::vector<Segment> segments_;
  std::vector<CrcField> crc_fields_;
  int64_t size_ = 0;
};

}  // namespace ckpt
