#include "planning/index/layout.h"

#include <algorithm>

namespace ckpt {
namespace {

int64_t floor_divide(int64_t a, int64_t b) { return a / b - (a % b < 0 ? 1 : 0); }

}  // namespace

Placement Run::at(int64_t index) const {
  Placement placement = first;
  for (size_t d = 0; d < step.size(); ++d) placement.box.offset[d] += index * step[d];
  placement.page += static_cast<uint32_t>(index * page_step);
  return placement;
}

Layout make_layout(std::span<const Placement> placements) {
  Layout layout;
  for (const Placement& next : placements) {
    if (!layout.empty() && layout.back().first.box.shape == next.box.shape) {
      Run& run = layout.back();
      if (run.count == 1) {
        for (size_t d = 0; d < run.step.size(); ++d) {
          run.step[d] = next.box.offset[d] - run.first.box.offset[d];
        }
        run.page_step = static_cast<int32_t>(next.page - run.first.page);
      }
      if (run.at(run.count) == next) {
        ++run.count;
        continue;
      }
    }
    layout.push_back({next, Dims(next.box.shape.size())});
  }
  return layout;
}

uint32_t LayoutTable::add(std::span<const Placement> placements) {
  Layout layout = make_layout(placements);
  Dims key;
  for (const Run& run : layout) {
    key.insert(key.end(), {std::ssize(run.step), run.count, run.first.page, run.page_step});
    for (const Dims* dims : {&run.first.box.offset, &run.first.box.shape, &run.step}) {
      key.insert(key.end(), dims->begin(), dims->end());
    }
  }
  const auto [existing, inserted] = indices_.try_emplace(std::move(key), layouts.size());
  if (inserted) layouts.push_back(std::move(layout));
  return existing->second;
}

std::vector<Placement> find_intersecting(const Layout& layout, const Box& box) {
  std::vector<Placement> found;
  if (count_elements(box.shape) == 0) return found;
  for (const Run& run : layout) {
    int64_t first = 0;
    int64_t last = run.count - 1;
    for (size_t d = 0; d < run.step.size(); ++d) {
      // Box i intersects `box` in this dimension if low <= i * step <= high.
      int64_t low = box.offset[d] - run.first.box.offset[d] - run.first.box.shape[d] + 1;
      int64_t high = box.offset[d] + box.shape[d] - run.first.box.offset[d] - 1;
      const int64_t step = std::abs(run.step[d]);
      if (run.step[d] < 0) std::swap(low = -low, high = -high);
      if (step != 0) {
        first = std::max(first, -floor_divide(-low, step));
        last = std::min(last, floor_divide(high, step));
      } else if (low > 0 || high < 0) {
        last = -1;
      }
    }
    for (int64_t i = first; i <= last; ++i) found.push_back(run.at(i));
  }
  return found;
}

int64_t count_placements(const Layout& layout) {
  int64_t count = 0;
  for (const Run& run : layout) count += run.count;
  return count;
}

}  // namespace ckpt
