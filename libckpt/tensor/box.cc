#include "ckpt/tensor/box.h"

#include <algorithm>

namespace ckpt {
namespace {

constexpr uint64_t kPrime = (uint64_t{1} << 61) - 1;

// SplitMix64's finalizer.
uint64_t hash_coordinate(size_t dim, int64_t coordinate) {
  uint64_t x = static_cast<uint64_t>(coordinate) + (dim + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return (x ^ (x >> 31)) % kPrime;
}

// Gives each element the pseudo-random weight prod(hash(d, x + 1) - hash(d, x)), whose sum
// over a box telescopes. Two different coverings have equal sums with a probability near 2^-61.
uint64_t compute_weight(const Box& box) {
  uint64_t product = 1;
  for (size_t d = 0; d < box.shape.size(); ++d) {
    const uint64_t side = hash_coordinate(d, box.offset[d] + box.shape[d]) + kPrime -
                          hash_coordinate(d, box.offset[d]);
    product = static_cast<uint64_t>(static_cast<__uint128_t>(product) * side % kPrime);
  }
  return product;
}

}  // namespace

int64_t count_elements(std::span<const int64_t> shape) {
  uint64_t product = 1;  // Unsigned, because it may overflow before a zero extent.
  for (const int64_t extent : shape) product *= static_cast<uint64_t>(extent);
  return static_cast<int64_t>(product);
}

bool is_within_shape(const Box& box, const Dims& shape) {
  if (box.offset.size() != shape.size() || box.shape.size() != shape.size()) return false;
  for (size_t d = 0; d < shape.size(); ++d) {
    if (box.offset[d] < 0 || box.shape[d] < 0 || box.offset[d] > shape[d] ||
        box.shape[d] > shape[d] - box.offset[d]) {
      return false;
    }
  }
  return true;
}

std::optional<Box> intersect(const Box& a, const Box& b) {
  Box intersection = a;
  for (size_t d = 0; d < a.shape.size(); ++d) {
    intersection.offset[d] = std::max(a.offset[d], b.offset[d]);
    intersection.shape[d] =
        std::min(a.offset[d] + a.shape[d], b.offset[d] + b.shape[d]) - intersection.offset[d];
    if (intersection.shape[d] <= 0) return std::nullopt;
  }
  return intersection;
}

Box slice_dimension(Box box, int dim, int64_t begin, int64_t end) {
  if (dim >= 0) {
    box.offset[dim] = begin;
    box.shape[dim] = end - begin;
  }
  return box;
}

std::vector<Box> split_range(const Box& box, int64_t begin, int64_t end) {
  std::vector<Box> boxes;
  while (begin < end) {
    // Takes as many complete rows as possible of the outermost dimension that `begin` is aligned
    // to.
    Box& slice = boxes.emplace_back(box);
    int64_t row_size = count_elements(box.shape);
    for (size_t d = 0; d < box.shape.size(); ++d) {
      row_size /= box.shape[d];
      const int64_t index = begin / row_size % box.shape[d];
      const int64_t row_count =
          begin % row_size == 0 ? std::min((end - begin) / row_size, box.shape[d] - index) : 0;
      slice.offset[d] += index;
      slice.shape[d] = std::max<int64_t>(row_count, 1);
      if (row_count > 0) break;
    }
    begin += count_elements(slice.shape);
  }
  return boxes;
}

bool is_exact_cover(std::span<const Box> boxes, const Box& region) {
  uint64_t sum = 0;
  for (const Box& slice : boxes) sum = (sum + compute_weight(slice)) % kPrime;
  return sum == compute_weight(region);
}

}  // namespace ckpt
