#pragma once

#include <span>

#include "ckpt/tensor/view.h"

namespace ckpt {

/// Copies between two host views of the same shape and any strides.
void copy_strided(const View& destination, const View& source);

/// Reverses the bytes of each word of `word_size` bytes. Does nothing if `word_size` is below 2.
void swap_bytes(std::span<std::byte> bytes, int word_size);

/// Applies View::sign_flips to the contiguous elements in `bytes`.
void flip_signs(std::span<std::byte> bytes, int element_size, uint16_t sign_flips);

}  // namespace ckpt
