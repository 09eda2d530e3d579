#pragma once

#include <array>
#include <string>

#include "support/crash_file_system.h"
#include "support/memory_object_store.h"

namespace ckpt::test {

/// From the most capable to the least.
inline const std::array<std::string, 4> kSimulatedBackends = {"LocalDisk", "PlainRenames",
                                                              "NoDirectoryRenames", "ObjectStore"};

/// One of kSimulatedBackends, in memory. Paths start with "/bucket".
struct SimulatedStorage {
  explicit SimulatedStorage(const std::string& backend)
      : is_object_store(backend == "ObjectStore") {
    file_system.has_links = file_system.has_exchange = backend == "LocalDisk";
    file_system.has_directory_renames = backend != "NoDirectoryRenames" && !is_object_store;
  }

  Storage& get() { return is_object_store ? static_cast<Storage&>(object_storage) : file_system; }

  void set_before_change(const std::function<void()>& hook) {
    file_system.before_change = object_store.before_change = hook;
  }

  /// Makes locks ineffective and every lease expired, so that each writer revokes all others.
  void disable_exclusion() {
    file_system.has_locks = false;
    file_system.file_age = object_store.object_age = std::chrono::hours(1);
  }

  bool is_object_store;
  CrashFileSystem file_system;
  MemoryObjectStore object_store;
  ObjectStorage object_storage{object_store};
};

}  // namespace ckpt::test
