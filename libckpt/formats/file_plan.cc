#include "formats/file_plan.h"

#include <algorithm>
#include <cstring>
#include <deque>

#include "codec/crc32.h"
#include "formats/ranges.h"
#include "transfer/limits.h"
#include "transfer/request_writer.h"

namespace ckpt {

size_t FilePlan::add_segment(Segment segment) {
  segment.offset = size_;
  size_ += segment.size;
  segments_.push_back(std::move(segment));
  return segments_.size() - 1;
}

size_t FilePlan::add_bytes(std::string bytes) {
  const int64_t size = std::ssize(bytes);
  return add_produced(size,
                      [bytes = std::move(bytes)](int64_t offset, std::span<std::byte> buffer) {
                        std::memcpy(buffer.data(), bytes.data() + offset, buffer.size());
                      });
}

size_t FilePlan::add_tensor(const Source& source, TensorId id, std::string name,
                            std::optional<Box> box) {
  const TensorInfo& info = source.tensor(id);
  if (!box) box = Box::from_shape(info.shape);
  return add_segment(
      {count_elements(box->shape) * info.dtype.size, {}, id, std::move(*box), std::move(name)});
}

size_t FilePlan::add_produced(int64_t size, Producer producer) {
  return add_segment({size, std::move(producer)});
}

std::span<const FilePlan::Segment> FilePlan::find_segments(int64_t begin, int64_t end) const {
  const auto first = std::ranges::upper_bound(segments_, begin, {}, &Segment::end_offset);
  return {first, std::ranges::lower_bound(first, segments_.end(), end, {}, &Segment::offset)};
}

void FilePlan::read_range(Source& source, int64_t begin, std::span<std::byte> buffer) const {
  const int64_t end = begin + std::ssize(buffer);
  std::vector<Read> reads;
  for (const Segment& segment : find_segments(begin, end)) {
    if (segment.size == 0) continue;
    // The overlap, relative to the segment.
    const int64_t first = std::max<int64_t>(begin - segment.offset, 0);
    const int64_t last = std::min(end - segment.offset, segment.size);
    if (segment.producer) {
      segment.producer(first, buffer.subspan(segment.offset + first - begin, last - first));
      continue;
    }
    const int element_size = source.tensor(segment.tensor).dtype.size;
    const int64_t index = first / element_size;
    add_range_reads(
        segment.tensor, segment.box, element_size, index, (last + element_size - 1) / element_size,
        buffer.data() + (segment.offset + index * element_size - begin), segment.name, reads);
  }
  if (!reads.empty()) source.read(reads, {});
}

void FilePlan::write(WritableFile& file, Source& source,
                     const ProgressCallback& on_progress) const {
  const StorageLimits limits = file.get_limits();
  // A request leaves a margin at both ends of the buffer, for the elements that it splits.
  const int64_t request_bytes = is_latency_bound(limits)
                                    ? choose_buffer_bytes(limits) - 2 * kDirectAlignment
                                    : StagingBuffer::kBytes / 2;
  std::deque<PiecewiseCrc> crcs;  // By segment.
  if (!crc_fields_.empty()) {
    for (const Segment& segment : segments_) crcs.emplace_back(segment.size);
  }

  WriteRequests requests{.files = {&file}, .limits = choose_copy_worker_limits(limits)};
  for (int64_t begin = 0; begin < size_; begin += request_bytes) {
    requests.sizes.push_back(std::min(request_bytes, size_ - begin));
  }
  requests.fill = [&](size_t index, TransferWorker& worker) {
    const int64_t begin = static_cast<int64_t>(index) * request_bytes;
    const int64_t end = begin + requests.sizes[index];
    const std::span bytes(worker.buffer() + kDirectAlignment, end - begin);
    read_range(source, begin, bytes);
    if (crcs.empty()) return bytes;
    for (const Segment& segment : find_segments(begin, end)) {
      const int64_t first = std::max(segment.offset, begin);
      const int64_t last = std::min(segment.end_offset(), end);
      crcs[&segment - segments_.data()].add(first - segment.offset,
                                            bytes.subspan(first - begin, last - first));
    }
    return bytes;
  };
  // A CRC field follows its segment, so that CRC is complete here.
  requests.before_write = [&](size_t /*index*/, int64_t begin, std::span<std::byte> bytes) {
    constexpr int64_t kCrcBytes = 4;
    const int64_t end = begin + std::ssize(bytes);
    for (auto field =
             std::ranges::upper_bound(crc_fields_, begin - kCrcBytes, {}, &CrcField::offset);
         field != crc_fields_.end() && field->offset < end; ++field) {
      const uint32_t crc = crcs[field->segment].get_value().value();
      for (int64_t offset = std::max(field->offset, begin);
           offset < std::min(field->offset + kCrcBytes, end); ++offset) {
        bytes[offset - begin] = static_cast<std::byte>(crc >> 8 * (offset - field->offset));
      }
    }
  };
  write_requests(requests, {}, on_progress);
  file.sync_and_close();
}

}  // namespace ckpt
