// PyTorch's names for element types.
#pragma once

#include <optional>
#include <string_view>

#include "base/dtype_table.h"
#include "formats/pickle/graph.h"

namespace ckpt::torch_format {

/// Returns the dtype that a pickled global such as `torch.float32` refers to.
std::optional<DType> as_dtype(const pickle::Value& value);

/// The dtype of a storage class, such as `torch.cuda.FloatStorage`.
std::optional<DType> get_storage_dtype(std::string_view class_name);

/// Returns a name such as "FloatStorage". Empty for the newer dtypes, which use untyped storages.
std::string_view get_storage_class(const DType& dtype);

/// The size of the words whose bytes are reversed in a big-endian file.
int get_word_size(const DType& dtype);

}  // namespace ckpt::torch_format
