#include "formats/utf8.h"

#include <gtest/gtest.h>

namespace ckpt::test {
namespace {

TEST(Utf8, AcceptsEveryCodePointAndSurrogatesOnlyOnRequest) {
  for (uint32_t code_point = 0; code_point <= 0x10ffff; ++code_point) {
    std::string text;
    append_utf8(text, code_point);
    ASSERT_EQ(is_utf8(text), code_point < 0xd800 || code_point > 0xdfff) << code_point;
    ASSERT_TRUE(is_utf8(text, /*allows_surrogates=*/true)) << code_point;
  }
}

TEST(Utf8, RejectsOverlongTruncatedAndOutOfRangeSequences) {
  for (const char* text : {"\x80", "\xc1\xbf", "\xe0\x9f\xbf", "\xf0\x8f\xbf\xbf", "\xe2\x82",
                           "\xc3z", "\xf4\x90\x80\x80", "\xff"}) {
    EXPECT_FALSE(is_utf8(text, /*allows_surrogates=*/true)) << percent_encode(text, {});
  }
}

}  // namespace
}  // namespace ckpt::test
