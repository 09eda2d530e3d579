#include "scan.h"

#include <set>

#include "base/parallel.h"
#include "device/transfer_worker.h"
#include "formats/ranges.h"
#include "tensor/cast.h"

namespace ckpt::cli {

void scan_tensors(std::span<const ScanItem> items, const ProgressCallback& on_progress,
                  const ScanVisitor& visit) {
  constexpr int64_t kTaskBytes = 512 << 10;  // Two fit a core's L2 cache.
  // Item i has tasks [task_ends[i - 1], task_ends[i]).
  std::vector<int64_t> task_ends;
  const auto get_task_element_count = [](const ScanItem& item) {
    int size = item.a.source->tensor(item.a.id).dtype.size;
    if (item.b.source != nullptr) {
      size = std::max(size, item.b.source->tensor(item.b.id).dtype.size);
    }
    return kTaskBytes / size;
  };
  std::set<Source*> sources;
  for (const ScanItem& item : items) {
    const int64_t elements = count_elements(item.a.source->tensor(item.a.id).shape);
    task_ends.push_back((task_ends.empty() ? 0 : task_ends.back()) +
                        (elements + get_task_element_count(item) - 1) /
                            get_task_element_count(item));
    sources.insert({item.a.source, item.b.source});
  }
  for (Source* source : sources) {
    if (source != nullptr) source->defer_checksums();
  }
  run_transfers(
      task_ends.empty() ? 0 : task_ends.back(), {}, {}, on_progress,
      [&](size_t task, TransferWorker& worker) {
        const size_t index =
            std::ranges::upper_bound(task_ends, static_cast<int64_t>(task)) - task_ends.begin();
        const ScanItem& item = items[index];
        const Box box = Box::from_shape(item.a.source->tensor(item.a.id).shape);
        const int64_t first =
            (static_cast<int64_t>(task) - (index > 0 ? task_ends[index - 1] : 0)) *
            get_task_element_count(item);
        const int64_t count =
            std::min(get_task_element_count(item), count_elements(box.shape) - first);
        const auto read_slice = [&](const ScanTensor& tensor, std::byte* buffer) {
          if (tensor.source == nullptr) return buffer;
          read_elements(*tensor.source, tensor.id, box, first, first + count, buffer, item.name);
          add_progress(count * tensor.source->tensor(tensor.id).dtype.size);
          return buffer;
        };
        visit(index, first, count, read_slice(item.a, worker.buffer()),
              read_slice(item.b, worker.buffer() + kTaskBytes));
      });
}

std::span<double> decode_batch(const DType& dtype, const std::byte* elements, int64_t index,
                               int64_t count, Batch& batch) {
  const auto numbers = std::span(batch).first(std::min(kBatchSize, count - index) *
                                              count_numbers_per_element(dtype));
  to_doubles(dtype, elements + index * dtype.size, numbers);
  return numbers;
}

}  // namespace ckpt::cli
