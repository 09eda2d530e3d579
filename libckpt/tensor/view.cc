#include "ckpt/tensor/view.h"

#include <utility>

namespace ckpt {

View View::make_dense(void* data, Box box, int element_size, Device device) {
  Dims strides(box.shape.size());
  int64_t stride = element_size;
  for (size_t d = strides.size(); d-- > 0; stride *= box.shape[d]) strides[d] = stride;
  return {static_cast<std::byte*>(data), std::move(box), std::move(strides), element_size, device};
}

View View::slice(Box region) const {
  int64_t byte_offset = 0;
  for (size_t d = 0; d < strides.size(); ++d) {
    byte_offset += (region.offset[d] - box.offset[d]) * strides[d];
  }
  return {data + byte_offset, std::move(region), strides, element_size, device, sign_flips};
}

bool View::is_dense() const {
  int64_t stride = element_size;
  for (size_t d = strides.size(); d-- > 0; stride *= box.shape[d]) {
    if (box.shape[d] != 1 && strides[d] != stride) return false;
  }
  return true;
}

}  // namespace ckpt
