#include "device/device_backend.h"

#include <cstring>

#include "tensor/strided_copy.h"

namespace ckpt {
namespace {

class HostBackend final : public DeviceBackend {
 public:
  void gather(const View& source, int64_t begin, int64_t size, std::byte* destination) override {
    if (source.is_dense()) {
      std::memcpy(destination, source.data + begin, size);
      return;
    }
    for (const auto& [buffer, tensor] :
         pair_views(destination, Device::host(), source.box, begin, size, source)) {
      copy_strided(buffer, tensor);
    }
  }

  void scatter(std::byte* source, const Box& chunk, int64_t begin, int64_t size,
               const View& destination) override {
    if (destination.box == chunk && destination.is_dense()) {
      std::memcpy(destination.data + begin, source, size);
      return;
    }
    for (const auto& [buffer, tensor] :
         pair_views(source, Device::host(), chunk, begin, size, destination)) {
      copy_strided(tensor, buffer);
    }
  }

  void wait() override {}
};

}  // namespace

DeviceBackend& get_host_backend() {
  static HostBackend instance;
  return instance;
}

std::vector<ViewPair> pair_views(std::byte* buffer, Device buffer_device, const Box& chunk,
                                 int64_t begin, int64_t size, const View& tensor) {
  const int element_size = tensor.element_size;
  std::vector<ViewPair> pairs;
  for (const Box& box : split_range(chunk, begin / element_size, (begin + size) / element_size)) {
    if (const std::optional<Box> overlap = intersect(box, tensor.box)) {
      pairs.push_back({View::make_dense(buffer, box, element_size, buffer_device).slice(*overlap),
                       tensor.slice(*overlap)});
    }
    buffer += count_elements(box.shape) * element_size;
  }
  return pairs;
}

}  // namespace ckpt
