// Each stream is split into windows. In round i, every rank receives window i of its stream: at
// step s of the round it sends to rank + s and receives from rank - s. A message has no header,
// because both sides derive the same sequence of boxes.
#include "checkpoint/export/redistribution.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <condition_variable>
#include <cstring>
#include <future>
#include <mutex>
#include <set>
#include <utility>

#include "base/cancellation.h"
#include "base/parallel.h"
#include "device/transfer_worker.h"

namespace ckpt {
namespace {

/// A byte range of a stream, as consecutive boxes of its tensors.
struct StreamWindow {
  struct Slice {
    TensorId tensor = 0;
    int element_size = 1;
    Box box;
    int64_t offset = 0;  // Within the window. A multiple of `element_size`.
  };

  int64_t offset = 0;
  int64_t size = 0;
  std::vector<Slice> slices{};

  [[nodiscard]] int64_t get_end_offset() const { return offset + size; }
};

std::vector<StreamWindow> split_into_windows(std::span<const Redistribution::StreamTensor> tensors,
                                             int64_t window_bytes) {
  std::vector<StreamWindow> windows;
  for (const auto& [id, element_size, shape] : tensors) {
    const int64_t element_count = count_elements(shape);
    for (int64_t begin = 0, end = 0; begin < element_count; begin = end) {
      if (windows.empty() || windows.back().size % element_size != 0 ||
          windows.back().size + element_size > window_bytes) {
        windows.push_back({windows.empty() ? 0 : windows.back().get_end_offset()});
      }
      StreamWindow& window = windows.back();
      end = std::min(element_count, begin + (window_bytes - window.size) / element_size);
      for (const Box& box : split_range(Box::from_shape(shape), begin, end)) {
        window.slices.push_back({id, element_size, box, window.size});
        window.size += count_elements(box.shape) * element_size;
      }
    }
  }
  return windows;
}

/// Two buffers that hold the windows of one stream in turn, between one producer and any number of
/// readers.
class WindowQueue {
 public:
  explicit WindowQueue(std::span<const StreamWindow> windows) : windows_(windows) {
    for (const StreamWindow& window : windows) unread_bytes_.push_back(window.size);
  }

  /// Returns the buffer for window `index` once its previous contents have been read. Calls `poll`
  /// before and during the wait.
  std::byte* acquire_buffer(size_t index, const std::function<void()>& poll) {
    const auto is_free = [&] {
      return index < buffers_.size() || unread_bytes_[index - buffers_.size()] == 0;
    };
    for (bool is_acquired = false; !is_acquired;) {
      poll();
      std::unique_lock lock(mutex_);
      is_acquired = changed_.wait_for(lock, kPollInterval, is_free);
    }
    std::vector<std::byte>& buffer = buffers_[index % buffers_.size()];
    buffer.resize(windows_[index].size);
    return buffer.data();
  }

  /// Makes the window of the last acquire_buffer() readable.
  void publish_window() {
    const std::lock_guard guard(mutex_);
    ++published_count_;
    changed_.notify_all();
  }

  /// A StreamReader.
  void read_range(int64_t offset, std::span<std::byte> buffer) {
    while (!buffer.empty()) {
      const StreamWindow& window =
          *std::ranges::upper_bound(windows_, offset, {}, &StreamWindow::get_end_offset);
      const auto index = static_cast<size_t>(&window - windows_.data());
      const int64_t size = std::min(std::ssize(buffer), window.get_end_offset() - offset);
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] { return index < published_count_ || is_cancelled_; });
      throw_if_cancelled();
      lock.unlock();
      std::memcpy(buffer.data(), &buffers_[index % buffers_.size()][offset - window.offset], size);
      lock.lock();
      unread_bytes_[index] -= size;
      if (unread_bytes_[index] == 0) changed_.notify_all();
      offset += size;
      buffer = buffer.subspan(size);
    }
  }

  void cancel_reads() {
    const std::lock_guard guard(mutex_);
    is_cancelled_ = true;
    changed_.notify_all();
  }

  void throw_if_cancelled() const {
    if (is_cancelled_) throw Error(ErrorCode::kInterrupted, "the save was cancelled.");
  }

  static constexpr std::chrono::milliseconds kPollInterval{50};

 private:
  std::span<const StreamWindow> windows_;
  std::array<std::vector<std::byte>, 2> buffers_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<int64_t> unread_bytes_;  // By window.
  size_t published_count_ = 0;
  std::atomic<bool> is_cancelled_ = false;
};

/// One rank's side of the rounds.
class ShardExchanger {
 public:
  ShardExchanger(Redistribution plan, int rank, Transport* transport)
      : plan_(std::move(plan)), rank_(rank), transport_(transport) {
    for (const auto& tensors : plan_.tensors_by_rank) {
      windows_by_rank_.push_back(split_into_windows(tensors, plan_.window_bytes));
      round_count_ = std::max(round_count_, windows_by_rank_.back().size());
    }
    // The sender and the receiver must list a tensor's shards in the same order.
    const auto get_offset = [](const auto& shard) -> const Dims& { return shard.box.offset; };
    for (auto& [id, shards] : plan_.locations) std::ranges::sort(shards, {}, get_offset);
    for (auto& [id, shards] : plan_.local_shards) std::ranges::sort(shards, {}, get_offset);
  }

  [[nodiscard]] size_t get_round_count() const { return round_count_; }
  [[nodiscard]] std::span<const StreamWindow> get_local_windows() const {
    return windows_by_rank_[rank_];
  }

  /// `window` receives this rank's window. It is null if its stream has ended.
  void run_round(size_t round, std::byte* window) {
    const int rank_count = static_cast<int>(windows_by_rank_.size());
    const std::vector<std::vector<View>> targets_by_rank = list_targets(round, window);
    copy_views(list_sources(round, rank_), targets_by_rank[rank_]);
    for (int step = 1; step < rank_count; ++step) {
      const int receiver = (rank_ + step) % rank_count;
      const int sender = (rank_ + rank_count - step) % rank_count;
      const std::vector<View> sources = list_sources(round, receiver);
      const Message outgoing = lay_out_message(sources, send_buffer_);
      const Message incoming = lay_out_message(targets_by_rank[sender], receive_buffer_);
      copy_views(sources, outgoing.views);
      transport_->pass(receiver, outgoing.bytes, sender, incoming.bytes);
      copy_views(incoming.views, targets_by_rank[sender]);
    }
  }

 private:
  struct Message {
    std::span<std::byte> bytes;
    std::vector<View> views{};
  };

  [[nodiscard]] std::span<const StreamWindow::Slice> get_slices(size_t round, int rank) const {
    if (round >= windows_by_rank_[rank].size()) return {};
    return windows_by_rank_[rank][round].slices;
  }

  // Returns the parts of this rank's shards that lie in the window of `receiver`.
  [[nodiscard]] std::vector<View> list_sources(size_t round, int receiver) const {
    std::vector<View> views;
    for (const StreamWindow::Slice& slice : get_slices(round, receiver)) {
      const auto shards = plan_.local_shards.find(slice.tensor);
      if (shards == plan_.local_shards.end()) continue;
      for (const View& shard : shards->second) {
        if (const auto box = intersect(shard.box, slice.box)) views.push_back(shard.slice(*box));
      }
    }
    return views;
  }

  // Returns, for each rank, the parts of `window` that its list_sources() fills.
  [[nodiscard]] std::vector<std::vector<View>> list_targets(size_t round, std::byte* window) const {
    std::vector<std::vector<View>> views(windows_by_rank_.size());
    for (const StreamWindow::Slice& slice : get_slices(round, rank_)) {
      const View target = View::make_dense(window + slice.offset, slice.box, slice.element_size);
      for (const auto& [rank, shard_box] : plan_.locations.at(slice.tensor)) {
        if (const auto box = intersect(shard_box, slice.box)) {
          views[rank].push_back(target.slice(*box));
        }
      }
    }
    return views;
  }

  // Returns dense views in `buffer` with the boxes of `views`. A message has at least one byte,
  // because a Transport always both sends and receives.
  static Message lay_out_message(std::span<const View> views, std::vector<std::byte>& buffer) {
    constexpr int64_t kAlignment = 16;
    const auto get_padded_size = [](const View& view) {
      return (view.bytes() + kAlignment - 1) / kAlignment * kAlignment;
    };
    size_t size = views.empty() ? 1 : 0;
    for (const View& view : views) size += get_padded_size(view);
    if (buffer.size() < size) buffer = std::vector<std::byte>(size);
    Message message{{buffer.data(), size}};
    std::byte* data = buffer.data();
    for (const View& view : views) {
      message.views.push_back(View::make_dense(data, view.box, view.element_size));
      data += get_padded_size(view);
    }
    return message;
  }

  void copy_views(std::span<const View> sources, std::span<const View> targets) const {
    if (sources.empty()) return;
    std::set<Device> devices = {Device::host()};
    for (const View& source : sources) devices.insert(source.device);
    run_transfers(
        sources.size(), devices, plan_.device_streams, {},
        [&](size_t index, TransferWorker& worker) { worker.copy(sources[index], targets[index]); },
        {.max_count = std::min<size_t>(get_cpu_worker_count(), 4)});
  }

  Redistribution plan_;
  int rank_;
  Transport* transport_;
  std::vector<std::vector<StreamWindow>> windows_by_rank_;
  size_t round_count_ = 0;
  std::vector<std::byte> send_buffer_;
  std::vector<std::byte> receive_buffer_;
};

}  // namespace

void redistribute_shards(Redistribution plan, const StreamConsumer& consume, Transport* transport,
                         Coordinator& coordinator) {
  ShardExchanger exchanger(std::move(plan), coordinator.rank(), transport);
  WindowQueue queue(exchanger.get_local_windows());
  std::atomic<int64_t> unreported_bytes = 0;
  // The destructor joins the thread.
  const std::shared_future<void> consumer =
      std::async(std::launch::async, [&, timeout = coordinator.timeout()] {
        const CancellationScope scope([&] { queue.throw_if_cancelled(); }, timeout);
        consume(std::bind_front(&WindowQueue::read_range, &queue), [&](int64_t byte_count) {
          unreported_bytes += byte_count;
          queue.throw_if_cancelled();
        });
      });
  // Returns whether the consumer has finished within `timeout`. Throws its error or another rank's.
  const auto poll_consumer = [&](std::chrono::milliseconds timeout) {
    const bool has_finished = consumer.wait_for(timeout) == std::future_status::ready;
    if (has_finished) consumer.get();
    coordinator.on_progress(unreported_bytes.exchange(0));
    return has_finished;
  };
  try {
    for (size_t round = 0; round < exchanger.get_round_count(); ++round) {
      const bool has_window = round < exchanger.get_local_windows().size();
      poll_consumer({});
      std::byte* window =
          has_window ? queue.acquire_buffer(round, [&] { poll_consumer({}); }) : nullptr;
      // A wait in the transport does not observe another rank's failure. So a rank reports a write
      // error only between rounds, and enters a round only together with all others.
      coordinator.barrier();
      if (round == 0 && coordinator.size() > 1) transport->open();
      exchanger.run_round(round, window);
      if (has_window) queue.publish_window();
    }
    while (!poll_consumer(WindowQueue::kPollInterval)) {
    }
  } catch (...) {
    queue.cancel_reads();
    throw;
  }
}

}  // namespace ckpt
