// Helpers for reading slices of a Source's tensors.
#pragma once

#include <string>
#include <vector>

#include "ckpt/state/source.h"

namespace ckpt {

/// Throws kInvalid unless the box and element size of `read` are valid for the tensor `info`.
void check_read(const Read& read, const TensorInfo& info);

/// Appends the reads that copy elements [begin, end) of `box`, in row-major order, to `buffer`.
void add_range_reads(TensorId id, const Box& box, int element_size, int64_t begin, int64_t end,
                     std::byte* buffer, const std::string& name, std::vector<Read>& reads);

/// Executes the reads of add_range_reads().
void read_elements(Source& source, TensorId id, const Box& box, int64_t begin, int64_t end,
                   std::byte* buffer, const std::string& name);

/// Splits the first dimension into at most `count` boxes, as torch.chunk() and FSDP do. Returns one
/// box for a scalar or an empty tensor.
std::vector<Box> split_rows(const Dims& shape, int64_t count);

}  // namespace ckpt
