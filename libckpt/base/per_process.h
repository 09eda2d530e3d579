#pragma once

#include <unistd.h>

#include <atomic>

namespace ckpt {

/// Returns this process's instance of T, which is never destroyed. A forked child gets a new
/// instance and never accesses its parent's, whose mutexes may be locked and whose handles it must
/// not free.
template <class T>
T& get_process_singleton() {
  struct Instance {
    pid_t pid = getpid();
    T value{};
  };
  static std::atomic<Instance*> current = nullptr;
  Instance* existing = current;
  if (existing == nullptr || existing->pid != getpid()) {
    auto* created = new Instance;
    if (current.compare_exchange_strong(existing, created)) return created->value;
    delete created;
  }
  return existing->value;
}

}  // namespace ckpt
