#pragma once

#include <algorithm>
#include <deque>
#include <memory>
#include <mutex>
#include <utility>

#include "base/per_process.h"
#include "codec/digest.h"

namespace ckpt {

/// A per-process cache of the most recently added values of type T. Thread-safe.
template <class T>
class PlanCache {
 public:
  static std::shared_ptr<const T> find(const Digest& key) {
    auto& self = get_process_singleton<PlanCache>();
    const std::lock_guard guard(self.mutex_);
    const auto found = std::ranges::find(self.entries_, key, &Entry::first);
    return found != self.entries_.end() ? found->second : nullptr;
  }

  static std::shared_ptr<const T> add(const Digest& key, T value) {
    auto& self = get_process_singleton<PlanCache>();
    const std::lock_guard guard(self.mutex_);
    if (self.entries_.size() == kMaxEntryCount) self.entries_.pop_back();
    return self.entries_.emplace_front(key, std::make_shared<T>(std::move(value))).second;
  }

 private:
  using Entry = std::pair<Digest, std::shared_ptr<const T>>;
  static constexpr size_t kMaxEntryCount = 4;

  std::mutex mutex_;
  std::deque<Entry> entries_;
};

}  // namespace ckpt
