#include "device/snapshot.h"

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <ranges>
#include <utility>

#include "base/per_process.h"
#include "device/host/host_buffer.h"

namespace ckpt {
namespace {

constexpr int64_t kViewAlignment = 64;

/// The first holds host tensors, and the second, which gets pinned, holds GPU tensors.
using Arenas = std::array<std::optional<HostBuffer>, 2>;

/// The bytes that `view` takes in an arena. Expanded dimensions are stored once.
int64_t get_arena_bytes(const View& view) {
  int64_t bytes = view.element_size;
  for (size_t d = 0; d < view.strides.size(); ++d) {
    if (view.strides[d] > 0 || view.box.shape[d] == 0) bytes *= view.box.shape[d];
  }
  return (bytes + kViewAlignment - 1) / kViewAlignment * kViewAlignment;
}

bool reserve_arenas(Arenas& arenas, const std::array<int64_t, 2>& sizes,
                    const Snapshot::Options& options) {
  int64_t growth = 0;
  for (size_t i = 0; i < arenas.size(); ++i) {
    growth += std::max<int64_t>(sizes[i] - (arenas[i] ? arenas[i]->size() : 0), 0);
  }
  if (growth > 0 && !options.can_allocate(growth)) return false;
  try {
    for (size_t i = 0; i < arenas.size(); ++i) {
      // The extra 1/128 keeps a slowly growing state from needing a new arena at each save.
      if (sizes[i] > (arenas[i] ? arenas[i]->size() : 0))
        arenas[i].emplace(sizes[i] + sizes[i] / 128);
    }
  } catch (const std::bad_alloc&) {
    return false;
  }
  return true;
}

/// Points `view` at `destination`, without gaps and in the dimension order that it has in memory.
/// Returns the original view with its dimensions sorted into that order.
View redirect_view(View& view, std::byte* destination) {
  std::vector<size_t> order;
  for (size_t d = 0; d < view.strides.size(); ++d) {
    if (view.box.shape[d] > 1 && view.strides[d] > 0) order.push_back(d);
  }
  std::ranges::stable_sort(order, std::greater(), [&](size_t d) { return view.strides[d]; });
  View source{view.data, {Dims(order.size()), {}}, {}, view.element_size, view.device};
  for (const size_t d : order) {
    source.box.shape.push_back(view.box.shape[d]);
    source.strides.push_back(view.strides[d]);
  }
  int64_t stride = view.element_size;
  for (auto d = order.rbegin(); d != order.rend(); stride *= view.box.shape[*d++]) {
    view.strides[*d] = stride;
  }
  view.data = destination;
  return source;
}

}  // namespace

std::unique_ptr<Snapshot> Snapshot::take(State& state, const Options& options) {
  std::vector<bool> is_deferred(state.tensors.size());
  for (const TensorId id : options.deferred_tensors) is_deferred.at(id) = true;
  // Each group is contiguous in its arena.
  std::map<std::pair<Device, bool>, std::vector<View*>> groups;
  std::array<int64_t, 2> sizes{};
  for (size_t id = 0; id < state.tensors.size(); ++id) {
    for (View& view : state.tensors[id].views) {
      sizes[view.device.is_gpu()] += get_arena_bytes(view);
      groups[{view.device, is_deferred[id]}].push_back(&view);
    }
  }
  for (const Device device : groups | std::views::keys | std::views::keys) {
    if (device.is_gpu()) wait_for_stream({device, state.streams[device]}, options.on_progress);
  }
  auto& arenas = get_process_singleton<Arenas>();
  if (sizes[0] + sizes[1] > options.max_bytes || !reserve_arenas(arenas, sizes, options)) {
    return nullptr;
  }

  auto snapshot = std::make_unique<Snapshot>();
  auto& gpus = snapshot->gpus_;
  std::vector<HostCopy> host_copies;
  std::array<int64_t, 2> offsets{};
  for (const auto& [key, views] : groups) {
    const auto [device, deferred] = key;
    for (View* view : views) {
      if (const int64_t size = get_arena_bytes(*view); size > 0) {
        HostBuffer& arena = *arenas[device.is_gpu()];
        const int64_t offset =
            std::exchange(offsets[device.is_gpu()], offsets[device.is_gpu()] + size);
        View source = redirect_view(*view, arena.data() + offset);
        if (device.is_gpu()) {
          if (gpus.empty() || gpus.back()->device() != device) {
            gpus.push_back(std::make_unique<GpuSnapshot>(device, arena));
          }
          gpus.back()->add_source(std::move(source), offset, size, deferred);
        } else {
          auto& copies =
              deferred && source.is_dense() ? snapshot->deferred_host_copies_ : host_copies;
          copies.push_back({std::move(source), view->data});
        }
      }
      view->device = Device::host();
    }
  }
  for (const auto& gpu : gpus) gpu->start_copies(options.uses_device_memory);
  copy_host_tensors(host_copies, /*may_be_unmapped=*/false);
  for (const auto& gpu : gpus) gpu->wait();
  state.streams.clear();
  return snapshot;
}

bool Snapshot::has_deferred_copies() const {
  return !deferred_host_copies_.empty() ||
         std::ranges::any_of(gpus_, &GpuSnapshot::has_deferred_copies);
}

void Snapshot::copy_deferred() {
  for (const auto& gpu : gpus_) gpu->copy_deferred();
  copy_host_tensors(std::exchange(deferred_host_copies_, {}), /*may_be_unmapped=*/true);
}

void Snapshot::drain() {
  for (const auto& gpu : gpus_) gpu->drain();
}

bool Snapshot::needs_pinning() const {
  return std::ranges::any_of(gpus_, &GpuSnapshot::needs_pinning);
}

void Snapshot::pin() {
  for (const auto& gpu : gpus_) gpu->pin();
}

}  // namespace ckpt
