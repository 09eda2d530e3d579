#include "base/dtype_table.h"

#include <gtest/gtest.h>

#include "tensor/cast.h"

namespace ckpt::test {
namespace {

TEST(DTypeTable, FindsDTypesByNameAndFamily) {
  EXPECT_EQ(find_dtype("complex128"), (DType{"complex128", 16}));
  EXPECT_EQ(find_dtype("uint4"), (DType{"uint4", 1}));
  EXPECT_EQ(find_dtype("float128"), std::nullopt);
  EXPECT_EQ(find_dtype_info({"float32", 2}), nullptr);
}

TEST(DTypeTable, RangeIsExactlyWhatCastsWithoutOverflow) {
  for (const char* name : {"float16", "bfloat16", "float32"}) {
    const DType dtype = parse_cast_target(name);
    const double limit = find_dtype_info(dtype)->range.upper;
    for (const double value : {std::nextafter(limit, 0.0), limit}) {
      float narrow = 0;
      auto* narrow_bytes = reinterpret_cast<std::byte*>(&narrow);
      EXPECT_EQ(
          cast({"float64", 8}, reinterpret_cast<const std::byte*>(&value), dtype, narrow_bytes, 1),
          value < limit)
          << name;
      double rounded = 0;
      to_doubles(dtype, narrow_bytes, {&rounded, 1});
      EXPECT_EQ(std::isfinite(rounded), value < limit) << name;
    }
  }
}

}  // namespace
}  // namespace ckpt::test
