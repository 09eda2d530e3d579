#include "checkpoint/nan_scan.h"

#include <algorithm>
#include <cstring>
#include <set>
#include <utility>

#include "device/transfer_worker.h"
#include "state/optimizer.h"

namespace ckpt {
namespace {

// Returns true if `(word ^ kFlip) & kMask` exceeds `kMaxNumber` for any word. The loop has no early
// exit, so that it vectorizes.
template <class Word, Word kMaxNumber, Word kMask = static_cast<Word>(~Word{}) / 2, Word kFlip = 0>
bool contains_nan(const std::byte* data, int64_t size) {
  Word has_nan = 0;
  for (size_t i = 0; i < static_cast<size_t>(size) / sizeof(Word); ++i) {
    Word word;
    std::memcpy(&word, data + i * sizeof(Word), sizeof(Word));
    has_nan |= static_cast<Word>(static_cast<Word>((word ^ kFlip) & kMask) > kMaxNumber);
  }
  return has_nan != 0;
}

using NanPredicate = bool (*)(const std::byte* data, int64_t size);

// Returns null for a dtype that cannot represent NaN.
NanPredicate get_nan_predicate(const DType& dtype) {
  const std::string& name = dtype.name;
  if (name == "float32" || name == "complex64") return contains_nan<uint32_t, 0x7f800000>;
  if (name == "bfloat16") return contains_nan<uint16_t, 0x7f80>;
  if (name == "float16" || name == "complex32") return contains_nan<uint16_t, 0x7c00>;
  if (name == "float64" || name == "complex128") return contains_nan<uint64_t, 0x7ffULL << 52>;
  if (name == "float8_e4m3fn") return contains_nan<uint8_t, 0x7e>;
  if (name == "float8_e5m2") return contains_nan<uint8_t, 0x7c>;
  if (name == "float8_e8m0fnu") return contains_nan<uint8_t, 0xfe, 0xff>;
  if (name.ends_with("fnuz")) return contains_nan<uint8_t, 0xfe, 0xff, 0x7f>;  // NaN is 0x80.
  return nullptr;
}

bool needs_nan_scan(const TensorInfo& info) {
  return (info.role == Role::kParameter || (info.role == Role::kPlain && !info.shape.empty())) &&
         get_nan_predicate(info.dtype) != nullptr;
}

// Before annotate(), optimizer state has Role::kPlain, so only the tree identifies it.
void mark_tensors_outside_optimizers(const Node& node, std::vector<bool>& is_outside) {
  if (node.kind == Kind::kTensor) is_outside.at(node.number) = true;
  if (is_optimizer_dict(node)) return;
  for (const Node& child : node.children) mark_tensors_outside_optimizers(child, is_outside);
}

// A byte range of one view, in row-major order.
struct ScanRange {
  const ParameterView* parameter;
  int64_t begin;
  int64_t size;
  bool has_nan = false;
};

// Accumulates reads from a Source, so that many small tensors take one call.
class NanScanBatch {
 public:
  static constexpr int64_t kMaxBytes = 64 << 20;

  [[nodiscard]] bool is_full() const { return byte_count_ >= kMaxBytes; }

  void add_read(const NamedTensor& tensor, const DType& dtype, Box box) {
    auto& buffer = buffers_.emplace_back(count_elements(box.shape) * dtype.size);
    const View view = View::make_dense(buffer.data(), std::move(box), dtype.size);
    views_.push_back({std::ssize(reads_), dtype, view});
    reads_.push_back({tensor.id, view, tensor.name});
    byte_count_ += view.bytes();
  }

  std::string find_nan_parameter(Source& source, const ProgressCallback& on_progress) const {
    source.read(reads_, {.on_progress = on_progress});
    const std::optional<TensorId> index = find_nan(views_, {}, on_progress, kDefaultWorkerCount);
    return index ? to_nonempty_name(reads_[*index].name) : "";
  }

 private:
  std::vector<std::vector<std::byte>> buffers_;
  std::vector<Read> reads_;
  std::vector<ParameterView> views_;  // The `id` of each is its index in `reads_`.
  int64_t byte_count_ = 0;
};

}  // namespace

std::vector<ParameterView> list_parameter_views(const State& state) {
  std::vector<bool> is_outside_optimizers(state.tensors.size());
  mark_tensors_outside_optimizers(state.tree, is_outside_optimizers);
  std::vector<ParameterView> views;
  for (TensorId id = 0; id < std::ssize(state.tensors); ++id) {
    const TensorInfo& info = state.tensors[id].info;
    if (!needs_nan_scan(info) || (info.role == Role::kPlain && !is_outside_optimizers[id]))
      continue;
    for (const View& view : state.tensors[id].views) views.push_back({id, info.dtype, view});
  }
  return views;
}

std::optional<TensorId> find_nan(std::span<const ParameterView> views, const Streams& streams,
                                 const ProgressCallback& on_progress, size_t max_worker_count) {
  std::set<Device> devices;
  std::vector<ScanRange> ranges;
  for (const ParameterView& parameter : views) {
    devices.insert(parameter.view.device);
    const int64_t size = parameter.view.bytes();
    for (int64_t begin = 0; begin < size; begin += StagingBuffer::kBytes) {
      ranges.push_back({&parameter, begin, std::min<int64_t>(StagingBuffer::kBytes, size - begin)});
    }
  }
  const auto scan_range = [&](size_t index, TransferWorker& worker) {
    ScanRange& range = ranges[index];
    const View& view = range.parameter->view;
    const bool is_zero_copy = is_contiguous_host_view(view);
    if (!is_zero_copy) {
      worker.gather(view, range.begin, range.size, worker.buffer());
      worker.wait();
    }
    range.has_nan = get_nan_predicate(range.parameter->dtype)(
        is_zero_copy ? view.data + range.begin : worker.buffer(), range.size);
  };
  run_transfers(ranges.size(), devices, streams, on_progress, scan_range,
                {.max_count = max_worker_count});
  const auto range = std::ranges::find_if(ranges, &ScanRange::has_nan);
  return range == ranges.end() ? std::nullopt : std::optional(range->parameter->id);
}

std::string find_nan_parameter(Source& source, const ProgressCallback& on_progress, int rank,
                               int rank_count) {
  const std::vector<NamedTensor> tensors = list_tensors(source);
  std::set<TensorId> visited_ids;
  NanScanBatch batch;
  for (const NamedTensor& tensor : tensors) {
    const TensorInfo& info = source.tensor(tensor.id);
    if (!needs_nan_scan(info) || info.bytes() == 0 || tensor.id % rank_count != rank ||
        !visited_ids.insert(tensor.id).second) {
      continue;
    }
    const int64_t row_count = info.shape.empty() ? 1 : info.shape[0];
    const int64_t max_row_count =
        std::max<int64_t>(1, NanScanBatch::kMaxBytes / (info.bytes() / row_count));
    for (int64_t row = 0; row < row_count; row += max_row_count) {
      Box box{Dims(info.shape.size(), 0), info.shape};
      if (!info.shape.empty()) {
        box.offset[0] = row;
        box.shape[0] = std::min(max_row_count, row_count - row);
      }
      batch.add_read(tensor, info.dtype, std::move(box));
      if (!batch.is_full()) continue;
      std::string name = std::exchange(batch, {}).find_nan_parameter(source, on_progress);
      if (!name.empty()) return name;
    }
  }
  return batch.find_nan_parameter(source, on_progress);
}

}  // namespace ckpt
