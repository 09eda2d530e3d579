#include <bit>

#include "formats/pickle/limits.h"
#include "formats/pickle/reader.h"
#include "formats/pickle/writer.h"
#include "parser_support.h"

namespace ckpt::pickle {
namespace {

using namespace std::string_literals;
using test::throws_error;

Value* parse_pickle(std::string bytes, Graph& graph) {
  Input input(std::move(bytes));
  return read(input, graph);
}

void parse_and_discard(std::string bytes) {
  Graph graph;
  parse_pickle(std::move(bytes), graph);
}

// Returns a list with a value of every kind, a shared value and a cycle.
Value* make_all_value_kinds(Graph& graph) {
  Value* shared = graph.add_string("é");
  Value* list = graph.add(ValueKind::kList);
  list->items = {shared,
                 shared,
                 list,
                 graph.add_none(),
                 graph.add_boolean(true),
                 graph.add(ValueKind::kFloat, std::bit_cast<int64_t>(-0.5)),
                 parse_digits(graph, "-0x10000000000000000", 16),
                 graph.add(ValueKind::kBytes, 0, "\0\xff"s),
                 graph.add(ValueKind::kSet, {graph.add_integer(70'000)}),
                 graph.add(ValueKind::kFrozenSet, {graph.add_integer(-1)}),
                 graph.add(ValueKind::kPersistent, {graph.add_tuple({shared})}),
                 graph.add_instance(graph.add_global("module", "Outer.Inner"),
                                    graph.add(ValueKind::kDict, {shared, graph.add_tuple({})}))};
  return list;
}

std::string make_sample_pickle() {
  Graph graph;
  return write(*make_all_value_kinds(graph), Dialect::kProtocol4, kMaxBytes);
}

TEST(Pickle, RoundTripPreservesValuesSharingAndCycles) {
  Graph graph;
  const Value* list = parse_pickle(make_sample_pickle(), graph);
  const Values& items = list->items;
  ASSERT_EQ(items.size(), 12);
  EXPECT_TRUE(items[0]->is_string("é"));
  EXPECT_EQ(items[1], items[0]);
  EXPECT_EQ(items[2], list);
  EXPECT_EQ(std::bit_cast<double>(items[5]->number), -0.5);
  EXPECT_EQ(format_hex(*items[6]), "-0x10000000000000000");
  EXPECT_EQ(items[7]->text, "\0\xff"s);
  EXPECT_EQ(items[11]->callee(), "module.Outer.Inner");
  EXPECT_NE(items[11]->find("é"), nullptr);
  EXPECT_EQ(write(*list, Dialect::kProtocol4, kMaxBytes), make_sample_pickle());
}

TEST(Pickle, IntegersRoundTripAtEncodingBoundaries) {
  for (const int64_t number :
       std::initializer_list<int64_t>{0, -1, 255, 256, 65'535, 65'536, INT32_MIN, INT32_MAX,
                                      int64_t{1} << 31, INT64_MIN, INT64_MAX}) {
    Graph graph;
    const Value* parsed =
        parse_pickle(write(*graph.add_integer(number), Dialect::kTorch, kMaxBytes), graph);
    EXPECT_EQ(parsed->kind, ValueKind::kInt);
    EXPECT_EQ(parsed->number, number);
  }
}

TEST(Pickle, TextOpcodesAndPython2NamesAreDecoded) {
  Graph graph;
  const Values& items =
      parse_pickle("(I01\nL-12L\nF1.5\nS'a\\n\\x41'\nV\\u00e9\nc__builtin__\nxrange\nt.", graph)
          ->items;
  ASSERT_EQ(items.size(), 6);
  EXPECT_EQ(items[0]->kind, ValueKind::kBool);
  EXPECT_EQ(items[1]->number, -12);
  EXPECT_EQ(std::bit_cast<double>(items[2]->number), 1.5);
  EXPECT_EQ(items[3]->text, "a\nA");
  EXPECT_EQ(items[4]->text, "é");
  EXPECT_EQ(items[5]->text, "builtins.range");
}

TEST(Pickle, MalformedInputIsCorrupt) {
  const std::pair<std::string, std::string> cases[] = {
      {".", "stack underflow"},
      {"N(.", "stack underflow"},
      {"Nt.", "missing pickle MARK"},
      {"(Nd.", "key has no value"},
      {"h\x05.", "memo index"},
      {"Np-1\n.", "memo index"},
      {"\x8c\x01\xff.", "not UTF-8"},
      {"NNR.", "not a tuple"},
      {"NNa.", "non-container"},
      {"NNb.", "non-object"},
      {"NN\x93.", "class name"},
      {"I1x\n.", "integer"},
      {"I" + std::string(5000, '9') + "\n.", "integer"},
      {"F\n.", "float"},
      {"S'a\n.", "quotes"},
      {"V\\u12\n.", "escape"},
      {"V\\U00110000\n.", "escape"},
      {"\xff", "unknown pickle opcode 0xff"},
      {"\x8e" + std::string(8, '\xff'), "truncated"},
  };
  for (const auto& [bytes, substring] : cases) {
    EXPECT_THAT([&] { parse_and_discard(bytes); }, throws_error(ErrorCode::kDamaged, substring))
        << substring;
  }
}

TEST(Pickle, UnsupportedFeaturesAreNotReportedAsCorrupt) {
  EXPECT_THAT([] { parse_and_discard("\x80\x06N."); },
              throws_error(ErrorCode::kVersion, "protocol 6"));
  EXPECT_THAT([] { parse_and_discard("\x82\x01."); },
              throws_error(ErrorCode::kInvalid, "extension codes"));
}

TEST(Pickle, EveryPrefixIsTruncated) {
  const std::string bytes = make_sample_pickle();
  for (size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_THAT([&] { parse_and_discard(bytes.substr(0, size)); },
                throws_error(ErrorCode::kDamaged, "truncated"))
        << size;
  }
}

TEST(Pickle, MutatedInputIsParsedOrRejected) {
  EXPECT_GT(test::count_rejected_mutations(make_sample_pickle(), parse_and_discard), 100);
}

// The limits hold only if the scan knows the argument layout of every opcode that the reader
// accepts.
TEST(Pickle, OpcodeScanBoundsValueCountForEveryOpcode) {
  const std::string arguments[] = {"",    "\0"s,  "\0\0"s, "\0\0\0\0"s, std::string(8, '\0'),
                                   "0\n", "''\n", "m\nn\n"};
  const std::string stacks[] = {"",   "N)",    "N)}", "]N",   "}NN",  "](",
                                "}(", "\x8f(", "(N",  "N)RN", "Va\n2"};
  for (int opcode = 0; opcode < 256; ++opcode) {
    for (const std::string& stack : stacks) {
      for (const std::string& argument : arguments) {
        // NOLINTNEXTLINE(performance-inefficient-string-concatenation)
        Input input("N\x94" + stack + static_cast<char>(opcode) + argument + "NNN.");
        Graph graph;
        int64_t value_count = 0;
        try {
          value_count = check_opcode_counts(input).values;
          read(input, graph);
        } catch (const ParseError&) {
          continue;
        }
        ASSERT_GE(value_count, std::ssize(graph)) << "opcode " << opcode;
      }
    }
  }
}

TEST(Pickle, ValueLimitIncludesExistingValues) {
  Input input("NN."s);
  EXPECT_EQ(check_opcode_counts(input, kMaxValues - 2).values, 2);
  EXPECT_THAT([&] { check_opcode_counts(input, kMaxValues - 1); },
              throws_error(ErrorCode::kInvalid, "limit of 33554432 values"));
}

TEST(Pickle, WriterRejectsOutputBeyondSizeLimit) {
  Graph graph;
  EXPECT_THAT(
      [&] { write(*graph.add_string(std::string(2 << 20, 'x')), Dialect::kTorch, 1 << 20); },
      throws_error(ErrorCode::kInvalid, "limit of 1 MiB"));
}

}  // namespace
}  // namespace ckpt::pickle
