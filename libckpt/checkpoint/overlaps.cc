#include "checkpoint/overlaps.h"

#include <algorithm>
#include <cstring>

#include "base/throw_error.h"
#include "state/names.h"
#include "tensor/copy_loops.h"

namespace ckpt {
namespace {

constexpr int64_t kOverlapWindowBytes = 16 << 20;

int64_t get_address(const View& view) { return reinterpret_cast<intptr_t>(view.data); }

int64_t get_end_address(const View& view) {
  int64_t end = get_address(view) + view.element_size;
  for (size_t dim = 0; dim < view.strides.size(); ++dim) {
    end += (view.box.shape[dim] - 1) * view.strides[dim];
  }
  return end;
}

struct TargetRange {
  int64_t begin;
  int64_t end;
  const View* view;
  const TensorCopy* copy;
};

// Returns a slice of `view` that holds all of its elements in the addresses [begin, end), if any.
std::optional<View> clip_view(View view, int64_t begin, int64_t end) {
  while (get_address(view) < end && get_end_address(view) > begin) {
    int outer = -1;
    for (int dim = 0; dim < std::ssize(view.strides); ++dim) {
      if (view.box.shape[dim] > 1 && (outer < 0 || view.strides[dim] > view.strides[outer])) {
        outer = dim;
      }
    }
    if (outer < 0 || view.strides[outer] == 0) return view;
    const int64_t stride = view.strides[outer];
    const int64_t extent = view.box.shape[outer];
    const int64_t first_row_end = get_end_address(view) - (extent - 1) * stride;
    const int64_t first = begin < first_row_end ? 0 : (begin - first_row_end) / stride + 1;
    const int64_t last = std::min(extent - 1, (end - 1 - get_address(view)) / stride);
    if (first > last) break;
    Box rows = view.box;
    rows.offset[outer] += first;
    rows.shape[outer] = last - first + 1;
    view = view.slice(std::move(rows));
    if (first < last) return view;
  }
  return std::nullopt;
}

// Replays the writes to one set of intersecting ranges in host memory, a window at a time.
class OverlapChecker {
 public:
  OverlapChecker(Source& source, std::span<const TargetRange> ranges,
                 const ProgressCallback& on_progress)
      : source_(source), ranges_(ranges), on_progress_(on_progress) {
    // With a cast, addresses are scaled so that elements are compared in their saved dtype.
    const auto get_dtype = [&](const TargetRange& range) {
      return source.tensor(range.copy->saved).dtype;
    };
    for (const TargetRange& range : ranges) {
      if (get_dtype(range).size == range.view->element_size) continue;
      saved_size_ = get_dtype(range).size;
      target_size_ = range.view->element_size;
      for (const TargetRange& other : ranges) {
        if (get_dtype(other) == get_dtype(range) && other.view->element_size == target_size_) {
          continue;
        }
        throw_conflict(*range.copy, *other.copy, "dtypes");
      }
      break;
    }
  }

  void check_window(int64_t begin, int64_t end) const {
    std::vector<TargetSlice> slices;
    int64_t low = INT64_MAX;
    int64_t high = 0;
    for (const TargetRange& range : ranges_) {
      if (range.end <= begin || range.begin >= end) continue;
      if (std::optional<View> view = clip_view(*range.view, begin, end)) {
        low = std::min(low, get_address(*view));
        high = std::max(high, get_end_address(*view));
        slices.push_back({range.copy, std::move(*view)});
      }
    }
    if (slices.size() < 2) return;
    std::vector<std::byte> memory(scale_bytes(high - low));
    std::vector<Read> reads;
    for (TargetSlice& slice : slices) {
      View& view = slice.target;
      view.data = memory.data() + scale_bytes(get_address(view) - low);
      view.element_size = static_cast<int>(scale_bytes(view.element_size));
      for (int64_t& stride : view.strides) stride = scale_bytes(stride);
      slice.values.resize(view.bytes());
      reads.push_back({slice.copy->saved, slice.get_values_view(), slice.copy->name});
    }
    source_.read(reads, {.on_progress = on_progress_});
    for (TargetSlice& slice : slices) slice.write_values();
    for (TargetSlice& slice : slices) {
      if (slice.has_values()) continue;
      for (TargetSlice& other : slices) {
        slice.write_values();
        other.write_values();
        if (!slice.has_values()) throw_conflict(*slice.copy, *other.copy, "values");
      }
    }
  }

 private:
  struct TargetSlice {
    const TensorCopy* copy;
    View target;
    std::vector<std::byte> values{};

    View get_values_view() {
      return View::make_dense(values.data(), target.box, target.element_size);
    }

    void write_values() {
      const CopyLoops loops(target, get_values_view());
      loops.for_each(target.data, values.data(), [&](std::byte* destination, std::byte* source) {
        std::memcpy(destination, source, loops.run);
      });
    }

    bool has_values() {
      const CopyLoops loops(target, get_values_view());
      bool is_equal = true;
      loops.for_each(target.data, values.data(), [&](std::byte* destination, std::byte* source) {
        is_equal = is_equal && std::memcmp(destination, source, loops.run) == 0;
      });
      return is_equal;
    }
  };

  [[nodiscard]] int64_t scale_bytes(int64_t bytes) const {
    return bytes / target_size_ * saved_size_;
  }

  [[noreturn]] static void throw_conflict(const TensorCopy& first, const TensorCopy& second,
                                          std::string_view difference) {
    throw_error(
        ErrorCode::kMismatch,
        "{} and {} share memory in the target state, but were saved with different {}. Untie "
        "them, or exclude one.",
        format_entry_name(first.name), format_entry_name(second.name), difference);
  }

  Source& source_;
  std::span<const TargetRange> ranges_;
  const ProgressCallback& on_progress_;
  int64_t saved_size_ = 1;
  int64_t target_size_ = 1;
};

}  // namespace

void check_overlapping_targets(Source& source, const State& target, const RestorePlan& plan,
                               const ProgressCallback& on_progress) {
  std::vector<TargetRange> ranges;
  ranges.reserve(plan.copies.size());
  for (const auto* copies : {&plan.copies, &plan.casts, &plan.indirect_copies}) {
    for (const TensorCopy& copy : *copies) {
      for (const View& view : target.tensors[copy.target].views) {
        if (view.bytes() == 0) continue;
        ranges.push_back({get_address(view), get_end_address(view), &view, &copy});
      }
    }
  }
  // Host and GPU memory share one address space.
  std::ranges::sort(ranges, {}, &TargetRange::begin);
  for (size_t first = 0, last = 0; first < ranges.size(); first = last) {
    int64_t end = ranges[first].end;
    bool has_several_copies = false;
    for (last = first + 1; last < ranges.size() && ranges[last].begin < end; ++last) {
      end = std::max(end, ranges[last].end);
      has_several_copies = has_several_copies || ranges[last].copy != ranges[first].copy;
    }
    if (!has_several_copies) continue;
    const OverlapChecker checker(source, std::span(ranges).subspan(first, last - first),
                                 on_progress);
    for (int64_t begin = ranges[first].begin; begin < end; begin += kOverlapWindowBytes) {
      checker.check_window(begin, begin + kOverlapWindowBytes);
    }
  }
}

}  // namespace ckpt
