#include "device/device_library.h"

#include <atomic>

namespace ckpt {
namespace {

std::atomic<DeviceLibrary*> registered_library = nullptr;

}  // namespace

void set_device_library(DeviceLibrary& library) { registered_library = &library; }

DeviceLibrary* get_device_library() { return registered_library; }

}  // namespace ckpt
