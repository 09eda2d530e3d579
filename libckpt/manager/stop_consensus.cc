// Each rank publishes its call index and then reads the key "leader". The first rank that requests
// a stop sets that key, reads all call indices, and chooses their maximum plus one. A rank that did
// not see the key has therefore published a lower index, and sees the key in its next call.
#include "manager/stop_consensus.h"

#include <algorithm>
#include <thread>

#include "base/throw_error.h"

namespace ckpt {

bool StopConsensus::cast_vote(bool is_stop_requested) {
  ++call_index_;
  if (!stop_index_ && group_.size == 1) {
    if (is_stop_requested) stop_index_ = call_index_;
  } else if (!stop_index_) {
    group_.store->set(key_prefix_ + std::to_string(group_.rank), std::to_string(call_index_));
    if (is_stop_requested || group_.store->get(key_prefix_ + "leader")) {
      stop_index_ = agree_on_stop_index();
    }
  }
  return stop_index_ && call_index_ >= *stop_index_;
}

int64_t StopConsensus::agree_on_stop_index() {
  Store& store = *group_.store;
  const std::string leader = store.set_once(key_prefix_ + "leader", std::to_string(group_.rank));
  if (leader == std::to_string(group_.rank)) {
    int64_t max_index = 0;
    for (int rank = 0; rank < group_.size; ++rank) {
      max_index = std::max<int64_t>(
          max_index, std::stoll(store.get(key_prefix_ + std::to_string(rank)).value_or("0")));
    }
    store.set(key_prefix_ + "stop_index", std::to_string(max_index + 1));
  }
  const auto deadline = std::chrono::steady_clock::now() + group_.timeout;
  for (;; std::this_thread::sleep_for(group_.size * Seconds(100e-6))) {
    if (const std::optional<std::string> stop_index = store.get(key_prefix_ + "stop_index")) {
      return std::stoll(*stop_index);
    }
    if (group_.interrupt) group_.interrupt();
    if (std::chrono::steady_clock::now() < deadline) continue;
    throw_error(
        ErrorCode::kTimeout,
        "rank {} requested a stop, and then did not respond for {:g} s. It was most likely killed.",
        leader, group_.timeout.count());
  }
}

}  // namespace ckpt
