#include "stats.h"

#include <cmath>
#include <map>
#include <mutex>

#include "progress.h"
#include "scan.h"
#include "tensor/cast.h"

namespace ckpt::cli {
namespace {

Stats compute_scalar_stats(std::span<const double> values) {
  Stats stats;
  for (const double value : values) {
    if (std::isfinite(value)) {
      stats.add({value, value, value, 1});
    } else {
      ++(std::isnan(value) ? stats.nan_count : stats.inf_count);
    }
  }
  return stats;
}

// Vectorized. Falls back to the scalar loop unless the sum is finite, which implies that every term
// is.
Stats compute_batch_stats(std::span<const double> values) {
  using Pair = double __attribute__((vector_size(16)));
  constexpr size_t kAccumulatorCount = 4;
  if (values.size() % (2 * kAccumulatorCount) != 0) return compute_scalar_stats(values);
  std::array<Pair, kAccumulatorCount> low;
  low.fill(Pair{values[0], values[0]});
  std::array<Pair, kAccumulatorCount> high = low;
  std::array<Pair, kAccumulatorCount> sums{};
  for (size_t i = 0; i < values.size(); i += 2 * kAccumulatorCount) {
    for (size_t accumulator = 0; accumulator < kAccumulatorCount; ++accumulator) {
      const Pair pair{values[i + 2 * accumulator], values[i + 2 * accumulator + 1]};
      low[accumulator] = low[accumulator] < pair ? low[accumulator] : pair;
      high[accumulator] = high[accumulator] > pair ? high[accumulator] : pair;
      sums[accumulator] += pair;
    }
  }
  Stats stats{.finite_count = std::ssize(values)};
  for (size_t i = 0; i < 2 * kAccumulatorCount; ++i) {
    stats.add({low[i / 2][i % 2], high[i / 2][i % 2], sums[i / 2][i % 2]});
  }
  return std::isfinite(stats.sum) ? stats : compute_scalar_stats(values);
}

}  // namespace

void Stats::add(const Stats& other) {
  *this = {
      std::min(min, other.min),          std::max(max, other.max),    sum + other.sum,
      finite_count + other.finite_count, nan_count + other.nan_count, inf_count + other.inf_count};
}

std::vector<std::optional<Stats>> compute_stats(Source& source, std::span<const Entry> entries) {
  std::vector<ScanItem> items;
  std::map<TensorId, size_t> item_indices;
  for (const Entry& entry : entries) {
    for (const TensorId id : entry.ids) {
      if (count_numbers_per_element(source.tensor(id).dtype) == 0) continue;
      if (item_indices.try_emplace(id, items.size()).second) {
        items.push_back({entry.name, {&source, id}});
      }
    }
  }
  std::vector<Stats> item_stats(items.size());
  std::mutex mutex;
  const auto visit = [&](size_t item, int64_t, int64_t count, const std::byte* elements,
                         const std::byte*) {
    const DType& dtype = source.tensor(items[item].a.id).dtype;
    const bool complex = count_numbers_per_element(dtype) == 2;
    Stats stats;
    Batch batch;
    for (int64_t index = 0; index < count; index += kBatchSize) {
      std::span<double> values = decode_batch(dtype, elements, index, count, batch);
      if (complex) values = values.first(values.size() / 2);
      for (size_t i = 0; complex && i < values.size(); ++i) {
        values[i] = std::hypot(batch[2 * i], batch[2 * i + 1]);
      }
      stats.add(compute_batch_stats(values));
    }
    const std::lock_guard guard(mutex);
    item_stats[item].add(stats);
  };
  scan_tensors(items, Progress("reading").on_progress(), visit);

  std::vector<std::optional<Stats>> result(entries.size());
  for (size_t i = 0; i < entries.size(); ++i) {
    for (const TensorId id : entries[i].ids) {
      if (!item_indices.contains(id)) continue;
      Stats sum = result[i].value_or(Stats{});
      sum.add(item_stats[item_indices[id]]);
      result[i] = sum;
    }
  }
  return result;
}

}  // namespace ckpt::cli
