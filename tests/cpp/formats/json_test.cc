#include "formats/json.h"

#include "parser_support.h"

namespace ckpt::test {
namespace {

constexpr std::string_view kSampleJson =
    R"({"z":[1,-2,0.5,true,null],"a":{"é\"\\":"[[[,:"},"":[]})";

TEST(Json, RoundTripPreservesKeyOrderAndEscapes) {
  const Node value = parse_json(kSampleJson, 2);
  EXPECT_EQ(value.children[0].text, "z");
  EXPECT_EQ(serialize_json(value), kSampleJson);
  EXPECT_EQ(parse_json("\xef\xbb\xbf" + serialize_json(value, 2), 2), value);
}

TEST(Json, IntegerBeyondInt64BecomesFloat) {
  EXPECT_EQ(parse_json("9223372036854775807", 1), Node::integer(INT64_MAX));
  EXPECT_EQ(parse_json("9223372036854775808", 1).kind, Kind::kFloat);
}

TEST(Json, MalformedInputIsCorrupt) {
  for (const char* text :
       {"", "]", "[1,]", "{\"a\"}", "[1] 2", "\"\xff\"", "\"\\ud800\"", "\"\\", "1e999"}) {
    EXPECT_THAT([&] { parse_json(text, 4); }, throws_error(ErrorCode::kDamaged, "not valid JSON"))
        << text;
  }
  EXPECT_THAT([] { parse_json(R"({"a":1,"a":2})", 4); },
              throws_error(ErrorCode::kDamaged, "twice"));
}

TEST(Json, MutatedInputIsParsedOrRejected) {
  const auto parse = [](const std::string& text) { parse_json(text, 2); };
  EXPECT_GT(count_rejected_mutations(std::string(kSampleJson), parse), 100);
}

TEST(Json, ReaderAndWriterHaveSameDepthLimit) {
  const Node value = parse_json("[[[1]]]", 3);
  EXPECT_NO_THROW(check_json_limits(value, 3, "a test"));
  EXPECT_THAT([] { parse_json("[[[1]]]", 2); },
              throws_error(ErrorCode::kInvalid, "limit of 2 levels"));
  EXPECT_THAT([&] { check_json_limits(value, 2, "a test"); },
              throws_error(ErrorCode::kInvalid, "nests deeper"));
}

TEST(Json, ArraySizeLimitAppliesToEachArrayOnly) {
  EXPECT_NO_THROW(parse_json(R"({"a":[1,[2,3]],"b":"1,2,3","c":0})", 3, /*max_array_size=*/2));
  EXPECT_THAT([] { parse_json("[1,[],3]", 3, /*max_array_size=*/2); },
              throws_error(ErrorCode::kInvalid, "limit of 2 items"));
}

}  // namespace
}  // namespace ckpt::test
