#include "support/generators.h"
#include "support/helpers.h"

namespace ckpt::test {
namespace {

TEST(Box, SplitRangeReturnsElementsInOrder) {
  EXPECT_TRUE(rc::check([] {
    const IndexTensor tensor(any_shape());
    const Box box = any_box(tensor.shape);
    const std::vector<int32_t> all = tensor.at(box);
    const int64_t begin = any_number(0, std::ssize(all));
    const int64_t end = any_number(begin, std::ssize(all));
    std::vector<int32_t> actual;
    for (const Box& slice : split_range(box, begin, end)) {
      for (const int32_t value : tensor.at(slice)) actual.push_back(value);
    }
    RC_ASSERT(actual == std::vector(all.begin() + begin, all.begin() + end));
  }));
}

TEST(Box, IntersectionContainsCommonElements) {
  EXPECT_TRUE(rc::check([] {
    const IndexTensor tensor(any_shape());
    const Box a = any_box(tensor.shape);
    const Box b = any_box(tensor.shape);
    std::vector<int32_t> expected;
    std::ranges::set_intersection(tensor.at(a), tensor.at(b), std::back_inserter(expected));
    const std::optional<Box> actual = intersect(a, b);
    RC_ASSERT(actual.has_value() == !expected.empty());
    if (actual) RC_ASSERT(tensor.at(*actual) == expected);
  }));
}

TEST(Box, ExactCoverMatchesElementCounts) {
  EXPECT_TRUE(rc::check([] {
    const IndexTensor tensor(any_shape());
    std::vector<Box> boxes = any_tiling(tensor.shape);
    RC_ASSERT(is_exact_cover(boxes, Box::from_shape(tensor.shape)));
    boxes[any_number(0, std::ssize(boxes) - 1)] = any_box(tensor.shape);
    std::vector<int> counts(tensor.values.size());
    for (const Box& box : boxes) {
      for (const int32_t value : tensor.at(box)) ++counts[value];
    }
    RC_ASSERT(is_exact_cover(boxes, Box::from_shape(tensor.shape)) ==
              (counts == std::vector(counts.size(), 1)));
  }));
}

TEST(Box, OverlapWithEqualGapIsNotExactCover) {
  const std::vector<Box> boxes = {{{0}, {2}}, {{1}, {2}}};
  EXPECT_FALSE(is_exact_cover(boxes, Box::from_shape({4})));
}

TEST(Box, OverflowingBoxIsNotWithinShape) {
  EXPECT_TRUE(is_within_shape({{1}, {3}}, {4}));
  EXPECT_FALSE(is_within_shape({{2}, {INT64_MAX}}, {4}));
  EXPECT_FALSE(is_within_shape({{-1}, {2}}, {4}));
  EXPECT_FALSE(is_within_shape({{0, 0}, {1, 1}}, {4}));
}

}  // namespace
}  // namespace ckpt::test
