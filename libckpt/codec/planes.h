// Lossless compression of one block. The bytes of its elements are separated into planes, because
// in trained weights the exponents are compressible and the mantissas are not. docs/format.md has
// the layout.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace ckpt {

/// The values are stored in checkpoints.
enum class Codec : uint8_t { kNone = 0, kPlanes = 1 };

/// Returns the number of bytes written to `output`, or 0 if the block does not shrink. `output` and
/// `scratch` are as large as `block`. Equal blocks give equal bytes.
size_t compress_planes(std::span<const std::byte> block, int element_size, std::byte* output,
                       std::byte* scratch);

/// Returns false unless `stored` decompresses to exactly the size of `block`. `scratch` is as large
/// as `block`. Safe for untrusted input.
bool decompress_planes(std::span<const std::byte> stored, int element_size,
                       std::span<std::byte> block, std::byte* scratch);

}  // namespace ckpt
