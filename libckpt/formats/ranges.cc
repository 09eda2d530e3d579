#include "formats/ranges.h"

#include <algorithm>

#include "base/strings.h"
#include "base/throw_error.h"
#include "state/names.h"

namespace ckpt {

void check_read(const Read& read, const TensorInfo& info) {
  const Box& box = read.into.box;
  if (is_within_shape(box, info.shape) && read.into.element_size == info.dtype.size) return;
  throw_error(ErrorCode::kInvalid, "cannot read {} at {} from {}, which is {} {}.",
              format_shape(box.shape), format_shape(box.offset), format_entry_name(read.name),
              escape_string(info.dtype.name), format_shape(info.shape));
}

void add_range_reads(TensorId id, const Box& box, int element_size, int64_t begin, int64_t end,
                     std::byte* buffer, const std::string& name, std::vector<Read>& reads) {
  for (Box& slice : split_range(box, begin, end)) {
    reads.push_back({id, View::make_dense(buffer, std::move(slice), element_size), name});
    buffer += reads.back().into.bytes();
  }
}

void read_elements(Source& source, TensorId id, const Box& box, int64_t begin, int64_t end,
                   std::byte* buffer, const std::string& name) {
  std::vector<Read> reads;
  add_range_reads(id, box, source.tensor(id).dtype.size, begin, end, buffer, name, reads);
  source.read(reads, {});
}

std::vector<Box> split_rows(const Dims& shape, int64_t count) {
  const Box full_box = Box::from_shape(shape);
  if (shape.empty() || count_elements(shape) == 0) return {full_box};
  const int64_t step = (shape[0] + count - 1) / count;
  std::vector<Box> boxes;
  for (int64_t begin = 0; begin < shape[0]; begin += step) {
    boxes.push_back(slice_dimension(full_box, 0, begin, std::min(begin + step, shape[0])));
  }
  return boxes;
}

}  // namespace ckpt
