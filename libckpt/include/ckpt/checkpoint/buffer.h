#pragma once

#include <complex>
#include <concepts>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "ckpt/checkpoint/entry.h"

namespace ckpt {

/// Returns the dtype of an arithmetic type. Construct others directly: `DType{"bfloat16", 2}`.
template <class T>
DType get_dtype() {
  const auto make_dtype = [](const char* kind) {
    return DType{kind + std::to_string(8 * sizeof(T)), sizeof(T)};
  };
  if constexpr (std::same_as<T, bool>) {
    return {"bool", 1};
  } else if constexpr (std::integral<T> || std::same_as<T, std::byte>) {
    return make_dtype(std::is_signed_v<T> ? "int" : "uint");
  } else if constexpr (std::same_as<T, float> || std::same_as<T, double>) {
    return make_dtype("float");
  } else {
    static_assert(std::same_as<T, std::complex<float>> || std::same_as<T, std::complex<double>>,
                  "Give the Buffer a DType");
    return make_dtype("complex");
  }
}

/// A non-owning reference to row-major memory that is saved as a tensor.
struct Buffer {
  Buffer(void* data, DType dtype, Dims shape, Device device = Device::host())
      : data(data), dtype(std::move(dtype)), shape(std::move(shape)), device(device) {}

  template <class T>
  Buffer(T* data, Dims shape, Device device = Device::host())
      : Buffer(data, get_dtype<T>(), std::move(shape), device) {}

  /// Returns this buffer as the shard at `offset` of a tensor of `global_shape`.
  [[nodiscard]] Buffer shard_of(Dims global_shape, Dims offset) const {
    Buffer shard = *this;
    shard.global_shape_and_offset.emplace(std::move(global_shape), std::move(offset));
    return shard;
  }

  void* data;
  DType dtype;
  Dims shape;
  Device device;
  void* stream = nullptr;  ///< The CUstream that uses it; the same for all buffers on one GPU.
  std::optional<std::pair<Dims, Dims>> global_shape_and_offset;
};

template <>
struct Adapter<Buffer> {
  static Entry entry(Buffer buffer);
};

}  // namespace ckpt
