// The LZF filter, which is built into h5py but not into libhdf5. Decompression only.
#pragma once

#include <cstddef>
#include <cstdint>

#include "formats/hdf5/library.h"

namespace ckpt::hdf5 {

inline constexpr H5Z_filter_t kLzf = 32000;

/// An H5Z_func_t. The size in `values` is only the writer's estimate: an earlier filter, or a
/// variable-length type, makes the real size smaller or larger.
size_t run_lzf_filter(unsigned flags, size_t value_count, const unsigned* values, size_t size,
                      size_t* capacity, void** buffer);

/// While it exists, the filter rejects a chunk of `dataset`, read by this thread, that should
/// decompress to `chunk_bytes` and does not. libhdf5 does not check that.
class ScopedChunkSize {
 public:
  ScopedChunkSize(hid_t dataset, int64_t chunk_bytes);
  ScopedChunkSize(const ScopedChunkSize&) = delete;
  ScopedChunkSize& operator=(const ScopedChunkSize&) = delete;
  ~ScopedChunkSize();
};

}  // namespace ckpt::hdf5
