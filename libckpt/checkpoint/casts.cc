#include "checkpoint/casts.h"

#include <algorithm>
#include <array>
#include <map>

#include "base/dtype_table.h"
#include "base/parallel.h"
#include "base/throw_error.h"
#include "state/names.h"
#include "tensor/cast.h"

namespace ckpt {
namespace {

// Large enough for one read to keep several workers busy.
constexpr int64_t kCastStagingBytes = 32 << 20;
constexpr int64_t kCastRegionAlignment = 16;

const NumericRange& get_numeric_range(const DType& dtype, const std::string& name) {
  const DTypeInfo* info = find_dtype_info(dtype);
  if (info != nullptr && info->kind != DTypeKind::kOpaque) return info->range;
  throw_error(
      ErrorCode::kMismatch,
      "cannot cast {} from or to {}, whose elements are not single numbers. Give the target the "
      "saved dtype.",
      format_entry_name(name), dtype.name);
}

// Regions that fit one staging buffer together, and the casts that they belong to.
struct CastBatch {
  std::vector<CastRegion> regions;
  std::vector<const TensorCopy*> casts;
  int64_t byte_count = 0;
};

std::vector<CastBatch> split_into_batches(std::span<const TensorCopy* const> casts,
                                          const Source& source, const State& target) {
  std::vector<CastBatch> batches;
  for (const TensorCopy* cast : casts) {
    const DType& dtype = source.tensor(cast->saved).dtype;
    const std::vector<View>& views = target.tensors[cast->target].views;
    const int64_t step = kCastStagingBytes / dtype.size;
    for (size_t index = 0; index < views.size(); ++index) {
      const int64_t element_count = count_elements(views[index].box.shape);
      for (int64_t begin = 0; begin < element_count; begin += step) {
        for (Box& box :
             split_range(views[index].box, begin, std::min(begin + step, element_count))) {
          int64_t byte_count = count_elements(box.shape) * dtype.size;
          byte_count += -byte_count & (kCastRegionAlignment - 1);
          if (batches.empty() || batches.back().byte_count + byte_count > kCastStagingBytes) {
            batches.emplace_back();
          }
          CastBatch& batch = batches.back();
          batch.regions.push_back({cast->target, index, std::move(box), dtype, batch.byte_count});
          batch.casts.push_back(cast);
          batch.byte_count += byte_count;
        }
      }
    }
  }
  return batches;
}

int64_t get_staging_size(const std::vector<CastBatch>& batches) {
  int64_t byte_count = 0;
  for (const CastBatch& batch : batches) byte_count = std::max(byte_count, batch.byte_count);
  return byte_count;
}

void read_batch(Restore& restore, const CastBatch& batch, std::byte* staging, Device device,
                const Streams& streams) {
  State regions{.tree = {}, .tensors = {}, .streams = streams};
  std::vector<TensorCopy> copies;
  for (size_t i = 0; i < batch.regions.size(); ++i) {
    const CastRegion& region = batch.regions[i];
    Tensor tensor = Tensor::from_view(region.saved_dtype,
                                      View::make_dense(staging + region.staging_offset, region.box,
                                                       region.saved_dtype.size, device));
    tensor.sharded = true;
    copies.push_back(
        {batch.casts[i]->saved, regions.add(std::move(tensor)).number, batch.casts[i]->name});
  }
  restore.read(regions, copies, /*collective=*/false);
}

void check_elements(const std::byte* data, int64_t element_count, const DType& saved_dtype,
                    const DType& target_dtype, const std::string& name) {
  const NumericRange& range = get_numeric_range(target_dtype, name);
  const int numbers = count_numbers_per_element(saved_dtype);
  std::array<double, 2048> buffer;
  const int64_t step = std::ssize(buffer) / numbers;
  for (int64_t begin = 0; begin < element_count; begin += step) {
    const std::span values(buffer.data(), std::min(step, element_count - begin) * numbers);
    to_doubles(saved_dtype, data + begin * saved_dtype.size, values);
    for (const double value : values) {
      if (!range.contains(value)) check_cast_value(value, target_dtype, name);
    }
  }
}

void check_batch(const CastBatch& batch, const std::byte* staging, const State& target) {
  constexpr int64_t kTaskElements = 1 << 18;
  std::vector<std::pair<size_t, int64_t>> tasks;  // The region's index, and the first element.
  for (size_t i = 0; i < batch.regions.size(); ++i) {
    for (int64_t begin = 0; begin < count_elements(batch.regions[i].box.shape);
         begin += kTaskElements) {
      tasks.emplace_back(i, begin);
    }
  }
  parallel_for(tasks.size(), get_cpu_worker_count(), {}, [&](size_t task, size_t /*worker*/) {
    const auto [index, begin] = tasks[task];
    const CastRegion& region = batch.regions[index];
    check_elements(staging + region.staging_offset + begin * region.saved_dtype.size,
                   std::min(kTaskElements, count_elements(region.box.shape) - begin),
                   region.saved_dtype, target.tensors[region.target].info.dtype,
                   batch.casts[index]->name);
  });
}

}  // namespace

void check_cast_value(double value, const DType& dtype, const std::string& name) {
  if (get_numeric_range(dtype, name).contains(value)) return;
  throw_error(
      ErrorCode::kMismatch,
      "cannot cast {} to {}: the saved value {} overflows it. Use a wider dtype for that tensor, "
      "or exclude it.",
      format_entry_name(name), dtype.name, value);
}

void check_cast_ranges(Restore& restore, const Source& source, const State& target) {
  std::vector<const TensorCopy*> narrowing;
  for (const TensorCopy& cast : restore.plan().casts) {
    const NumericRange& saved = get_numeric_range(source.tensor(cast.saved).dtype, cast.name);
    if (!get_numeric_range(target.tensors[cast.target].info.dtype, cast.name).contains(saved)) {
      narrowing.push_back(&cast);
    }
  }
  const std::vector<CastBatch> batches = split_into_batches(narrowing, source, target);
  std::vector<std::byte> staging(get_staging_size(batches));
  for (const CastBatch& batch : batches) {
    read_batch(restore, batch, staging.data(), Device::host(), {});
    check_batch(batch, staging.data(), target);
  }
}

void apply_casts(Restore& restore, const Source& source, const State& target,
                 RestoreAdapter& adapter) {
  std::map<Device, std::vector<const TensorCopy*>> by_device;
  for (const TensorCopy& cast : restore.plan().casts) {
    by_device[target.tensors[cast.target].info.device()].push_back(&cast);
  }
  for (const auto& [device, casts] : by_device) {
    const std::vector<CastBatch> batches = split_into_batches(casts, source, target);
    const View staging = adapter.allocate_staging(device, get_staging_size(batches));
    for (const CastBatch& batch : batches) {
      read_batch(restore, batch, staging.data, staging.device, target.streams);
      adapter.convert_regions(batch.regions);
    }
  }
}

}  // namespace ckpt
