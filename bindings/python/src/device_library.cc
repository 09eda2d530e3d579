#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "callbacks.h"
#include "device/device_library.h"
#include "module.h"

namespace ckpt::python {
namespace {

uintptr_t get_address(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

/// Calls a function of libckpt._device_library from any thread.
template <class Result = void>
Result call_library(const char* name, const auto&... arguments) {
  return call_python([&] {
    const nb::object result =
        nb::module_::import_("libckpt._device_library").attr(name)(arguments...);
    if constexpr (!std::is_void_v<Result>) return nb::cast<Result>(result);
  });
}

void free_device_memory(std::byte* memory) {
  try {
    call_library("free_memory", get_address(memory));
  } catch (const std::exception&) {  // A device fault, which the next copy reports.
  }
}

class PythonDeviceLibrary final : public DeviceLibrary {
 public:
  std::shared_ptr<std::byte> allocate(int64_t size, const CudaStream& stream) override {
    const auto address = call_library<uintptr_t>("allocate_memory", size, stream.device.index,
                                                 get_address(stream.handle));
    if (address == 0) return nullptr;
    return {reinterpret_cast<std::byte*>(address), free_device_memory};
  }

  void copy(const View& destination, const View& source, const CudaStream& stream) override {
    call_library("copy_strided", get_address(destination.data), destination.strides,
                 get_address(source.data), source.strides, source.box.shape, source.element_size,
                 stream.device.index, get_address(stream.handle));
  }

  std::optional<AllocatorUsage> get_usage(Device device) override {
    using Fields = std::tuple<int64_t, int64_t, int64_t, double, std::optional<int64_t>>;
    return call_library<std::optional<Fields>>("get_allocator_usage", device.index)
        .transform(
            [](const Fields& fields) { return std::make_from_tuple<AllocatorUsage>(fields); });
  }

  void log_warning(const std::string& message) override { call_library("log_warning", message); }
};

}  // namespace

void register_device_library() {
  static auto& library = *new PythonDeviceLibrary;
  set_device_library(library);
}

}  // namespace ckpt::python
