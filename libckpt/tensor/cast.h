// Numeric conversions of tensor elements. The rest of the core treats elements as bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "ckpt/base/dtype.h"

namespace ckpt {

/// Returns true for a real floating-point dtype with one number in each element.
bool is_floating(const DType& dtype);

/// Returns 2 for a complex dtype, 1 for a real one, and 0 for an opaque or unknown one.
int count_numbers_per_element(const DType& dtype);

/// Fills `destination` with the first numbers at `source`, which must be aligned for them.
/// count_numbers_per_element(dtype) must not be zero.
void to_doubles(const DType& dtype, const std::byte* source, std::span<double> destination);

/// Parses a dtype name such as "bf16", "bfloat16" or "torch.bfloat16". Throws kInvalid, listing the
/// choices, unless cast() can produce that dtype.
DType parse_cast_target(std::string_view text);

/// Converts `count` floating-point elements, rounding to nearest even as PyTorch does. Returns
/// false if a finite element overflows `destination_dtype`.
[[nodiscard]] bool cast(const DType& source_dtype, const std::byte* source,
                        const DType& destination_dtype, std::byte* destination, int64_t count);

}  // namespace ckpt
