#include "formats/hdf5/lzf.h"

#include <algorithm>
#include <span>

#include "formats/hdf5/chunked_source.h"

namespace ckpt::hdf5 {
namespace {

// The size that the filter's output must have, or 0 if that is unknown.
thread_local size_t required_output_size = 0;

// Each control byte starts a run of literals, or a copy of earlier output. Returns the output's
// size, or 0 for malformed input. With a null `output` it only validates and measures.
size_t decompress_lzf(std::span<const uint8_t> input, uint8_t* output) {
  size_t output_size = 0;
  for (size_t index = 0; index < input.size();) {
    const size_t control = input[index++];
    size_t length = control < 32 ? control + 1 : (control >> 5) + 2;
    if (control < 32) {
      if (length > input.size() - index) return 0;
      if (output != nullptr) std::copy_n(&input[index], length, output + output_size);
      index += length;
    } else {
      if (length == 9 && index < input.size()) length += input[index++];
      if (index == input.size()) return 0;
      const size_t distance = ((control & 31) << 8) + input[index++] + 1;
      if (distance > output_size) return 0;
      for (size_t i = output_size; output != nullptr && i < output_size + length; ++i) {
        output[i] = output[i - distance];
      }
    }
    output_size += length;
  }
  return output_size;
}

// Whether no filter that a writer applies before LZF changes a chunk's size.
bool lzf_receives_full_chunks(hid_t dataset) {
  const Handle creation(get_api().H5Dget_create_plist(dataset));
  for (int i = 0; i < get_api().H5Pget_nfilters(creation); ++i) {
    const H5Z_filter_t filter =
        get_api().H5Pget_filter2(creation, i, nullptr, nullptr, nullptr, 0, nullptr, nullptr);
    if (filter != H5Z_FILTER_SHUFFLE) return filter == kLzf;
  }
  return false;
}

}  // namespace

size_t run_lzf_filter(unsigned flags, size_t value_count, const unsigned* values, size_t size,
                      size_t* capacity, void** buffer) {
  if ((flags & H5Z_FLAG_REVERSE) == 0) return 0;
  const std::span input(static_cast<const uint8_t*>(*buffer), size);
  const size_t output_size = decompress_lzf(input, nullptr);
  if (output_size == 0 || (required_output_size != 0 && output_size != required_output_size)) {
    return 0;
  }
  // A later filter may trust its own header, and read as much as a full chunk holds.
  const size_t allocated_size = std::max<size_t>(output_size, value_count > 2 ? values[2] : 0);
  if (allocated_size > 2 * kMaxChunkBytes) return 0;
  void* output =
      get_api().H5allocate_memory(allocated_size, /*clear=*/allocated_size > output_size);
  if (output == nullptr) return 0;
  decompress_lzf(input, static_cast<uint8_t*>(output));
  get_api().H5free_memory(std::exchange(*buffer, output));
  *capacity = allocated_size;
  return output_size;
}

ScopedChunkSize::ScopedChunkSize(hid_t dataset, int64_t chunk_bytes) {
  required_output_size = lzf_receives_full_chunks(dataset) ? chunk_bytes : 0;
}

ScopedChunkSize::~ScopedChunkSize() { required_output_size = 0; }

}  // namespace ckpt::hdf5
