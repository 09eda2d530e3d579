#include "formats/hdf5/chunked_source.h"

#include <algorithm>
#include <set>

#include "base/parallel.h"
#include "base/strings.h"
#include "base/throw_error.h"
#include "device/transfer_worker.h"
#include "formats/blobs.h"
#include "formats/hdf5/lzf.h"
#include "tensor/strided_copy.h"

namespace ckpt::hdf5 {
namespace {

constexpr size_t kMaxOpenDatasets = 2;
// Rows are read in order, so the cache should hold one row of chunks.
constexpr int64_t kCacheBytes = 48 << 20;
constexpr size_t kCacheSlots = 10007;

}  // namespace

ChunkedSource::ChunkedSource(const std::string& path, std::vector<Dataset> datasets)
    : info_{path, "hdf5", 1, {}}, datasets_(std::move(datasets)), file_(open_read_only(path)) {}

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has loaded the library.
ChunkedSource::~ChunkedSource() {
  const Hdf5Lock lock;
  open_datasets_.clear();
  file_ = Handle();
}

hid_t ChunkedSource::open_dataset(TensorId id) {
  const auto iterator =
      std::ranges::find(open_datasets_, id, [](auto& entry) { return entry.first; });
  if (iterator != open_datasets_.end()) return iterator->second;
  const Handle access = make_object_access_list();
  check(get_api().H5Pset_chunk_cache(access, kCacheSlots,
                                     std::max(kCacheBytes, datasets_[id].chunk_bytes), 0.75));
  if (open_datasets_.size() == kMaxOpenDatasets) open_datasets_.pop_back();
  return open_datasets_
      .emplace_front(id, Handle(get_api().H5Dopen2(file_, datasets_[id].name.c_str(), access)))
      .second;
}

void ChunkedSource::read_range(TensorId id, const Box& box, int64_t begin, int64_t end,
                               std::byte* to) {
  const Element& element = datasets_[id].element;
  const Hdf5Lock lock;
  try {
    const hid_t dataset = open_dataset(id);
    const ScopedChunkSize chunk_size(dataset, datasets_[id].chunk_bytes);
    const Handle type = element.is_padded ? make_type(element.dtype).value()
                                          : Handle(get_api().H5Dget_type(dataset));
    const Handle space(get_api().H5Dget_space(dataset));
    for (const Box& sub_box : split_range(box, begin, end)) {
      const std::vector<hsize_t> start(sub_box.offset.begin(), sub_box.offset.end());
      const std::vector<hsize_t> count(sub_box.shape.begin(), sub_box.shape.end());
      if (!start.empty()) {
        check(get_api().H5Sselect_hyperslab(space, H5S_SELECT_SET, start.data(), nullptr,
                                            count.data(), nullptr));
      }
      // With H5D_FILL_TIME_NEVER, the library does not write the unallocated parts.
      const std::span bytes(to, count_elements(sub_box.shape) * element.dtype.size);
      std::ranges::fill(bytes, std::byte{0});
      check(
          get_api().H5Dread(dataset, type, make_dataspace(sub_box.shape), space, H5P_DEFAULT, to));
      if (!element.is_padded) swap_bytes(bytes, element.swap_width);
      add_progress(std::ssize(bytes));
      to += bytes.size();
    }
  } catch (const Hdf5Error& error) {
    throw_error(ErrorCode::kDamaged, "cannot read {}: {} is corrupt ({}). {}",
                quote_string(datasets_[id].name), quote_string(info_.path), error.what(),
                kDownloadHint);
  }
}

// Uses one worker: libhdf5 calls are serialized, and more workers would only reorder the reads.
void ChunkedSource::read(std::span<const Read> reads, const ReadOptions& options) {
  std::set<Device> devices;
  std::vector<std::pair<const Read*, int64_t>> tasks;
  for (const Read& read : reads) {
    devices.insert(read.into.device);
    for (int64_t offset = 0; offset < read.into.bytes(); offset += StagingBuffer::kBytes) {
      tasks.emplace_back(&read, offset);
    }
  }
  const auto work = [&](size_t task, TransferWorker& worker) {
    const auto [read, begin] = tasks[task];
    const View& into = read->into;
    const int64_t size = std::min(StagingBuffer::kBytes, into.bytes() - begin);
    std::byte* to = is_contiguous_host_view(into) ? into.data + begin : worker.buffer();
    read_range(read->tensor, into.box, begin / into.element_size,
               (begin + size) / into.element_size, to);
    if (to == worker.buffer()) worker.scatter(to, into.box, begin, size, into);
  };
  run_transfers(tasks.size(), devices, options.streams, options.on_progress, work,
                {.max_count = 1});
}

std::vector<Error> ChunkedSource::verify(const ProgressCallback& on_progress) {
  std::vector<Error> errors;
  for (TensorId id = 0; id < std::ssize(datasets_); ++id) {
    const TensorInfo& info = tensor(id);
    const int64_t step = StagingBuffer::kBytes / info.dtype.size;
    const int64_t elements = count_elements(info.shape);
    const auto work = [&](size_t task, TransferWorker& worker) {
      const int64_t begin = static_cast<int64_t>(task) * step;
      read_range(id, Box::from_shape(info.shape), begin, std::min(begin + step, elements),
                 worker.buffer());
    };
    try {
      run_transfers((elements + step - 1) / step, {}, {}, on_progress, work, {.max_count = 1});
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kDamaged) throw;
      errors.push_back(error);
    }
  }
  return errors;
}

}  // namespace ckpt::hdf5
