// Each writer's output must be readable: a state either round-trips or is rejected when written.
#include <bit>
#include <numeric>

#include "ckpt/formats/open.h"
#include "formats/nodes.h"
#include "parser_support.h"

namespace ckpt::test {
namespace {

using namespace std::string_literals;

class RoundTrip : public ::testing::TestWithParam<std::string> {
 protected:
  RoundTrip() { std::ranges::iota(elements, uint8_t{1}); }

  Node add_tensor(const DType& dtype = {"int32", 4}, const Dims& shape = {2}) {
    return state.add(Tensor::from_view(
        dtype, View::make_dense(elements.data(), Box::from_shape(shape), dtype.size)));
  }

  // Returns a tensor inside `depth` nested dicts.
  Node make_nested_dicts(int depth) {
    Node node = add_tensor();
    for (int i = 0; i < depth; ++i)
      node = std::move(Node::dict().add(Node::string("k"), std::move(node)));
    return node;
  }

  void expect_saved_tree(Source& source) {
    Node tree = source.tree();
    Node expected = state.tree;
    std::vector<TensorInfo> expected_tensors;
    for_each_node(Kind::kTensor, expected, [&](Node& leaf) {
      expected_tensors.push_back(state.tensors[std::exchange(leaf.number, 0)].info);
    });
    size_t index = 0;
    for_each_node(Kind::kTensor, tree, [&](Node& leaf) {
      const TensorInfo& info = source.tensor(leaf.number);
      EXPECT_EQ(info.dtype, expected_tensors.at(index).dtype);
      EXPECT_EQ(info.shape, expected_tensors.at(index++).shape);
      std::vector<uint8_t> bytes(info.bytes());
      const Read read{std::exchange(leaf.number, 0),
                      View::make_dense(bytes.data(), Box::from_shape(info.shape), info.dtype.size),
                      {}};
      source.read({&read, 1}, {});
      EXPECT_TRUE(std::ranges::starts_with(elements, bytes));
    });
    EXPECT_TRUE(tree == expected);
  }

  void expect_round_trip() {
    save_in_format(state, path, GetParam());
    expect_saved_tree(*open(path));
  }

  // Returns whether the writer rejected the state.
  bool expect_round_trip_or_limit_error() {
    try {
      save_in_format(state, path, GetParam());
    } catch (const Error& error) {
      EXPECT_EQ(error.code(), ErrorCode::kInvalid);
      EXPECT_THAT(error.what(), ::testing::AnyOf(HasSubstr("limit"), HasSubstr("dimensions")));
      EXPECT_TRUE(std::filesystem::is_empty(directory.path));
      return true;
    }
    expect_saved_tree(*open(path));
    std::filesystem::remove_all(path);
    return false;
  }

  TemporaryDirectory directory{"/dev/shm"};
  Path path = directory.path / "checkpoint";
  std::array<uint8_t, 64> elements{};
  State state{Node::dict(), {}, {}};
};

INSTANTIATE_TEST_SUITE_P(AllFormats, RoundTrip,
                         ::testing::Values("ckpt", "safetensors", "hdf5", "torch", "dcp",
                                           "libtorch"),
                         [](const auto& test) { return test.param; });

TEST_P(RoundTrip, TensorsKeepDtypeShapeAndElements) {
  for (const DType& dtype : {DType{"float64", 8}, DType{"bfloat16", 2}, DType{"uint16", 2},
                             DType{"complex64", 8}, DType{"float8_e4m3fn", 1}}) {
    state.tree.add(Node::string(dtype.name), add_tensor(dtype, {2, 3}));
  }
  state.tree.add(Node::string("scalar"), add_tensor({"int64", 8}, {}));
  state.tree.add(Node::string("empty"), add_tensor({"int64", 8}, {0, 3}));
  expect_round_trip();
}

TEST_P(RoundTrip, NonTensorValuesAndKeysAreExact) {
  state.tree.add(
      Node::string("values"),
      Node::list({Node(), Node{Kind::kBool, 1}, Node::integer(INT64_MIN),
                  Node{Kind::kFloat, std::bit_cast<int64_t>(-0.0)}, Node::string("é\0\""s),
                  Node{Kind::kBytes, 0, "\xff\0"s}, make_tuple_node({Node::dict()})}));
  state.tree.add(Node::integer(3), add_tensor()).add(Node::string("a/b%"), add_tensor());
  state.tree.add(Node::string("text"), Node::string("value"));
  expect_round_trip();
}

TEST_P(RoundTrip, TiedTensorsStayTied) {
  const Node tensor = add_tensor();
  state.tree.add(Node::string("a"), tensor).add(Node::string("b"), tensor);
  save_in_format(state, path, GetParam());
  const auto source = open(path);
  EXPECT_EQ(source->tree().find("a")->number, source->tree().find("b")->number);
}

TEST_P(RoundTrip, MaximumDepthIsReadable) {
  state.tree = make_nested_dicts(kMaxDepth);
  expect_round_trip();
}

TEST_P(RoundTrip, ExcessiveDepthIsReadableOrRejected) {
  for (const int depth : {kMaxDepth + 1, kMaxDepth + 2, 2 * kMaxDepth}) {
    state.tensors.clear();
    state.tree = make_nested_dicts(depth);
    expect_round_trip_or_limit_error();
  }
  state.tensors.clear();
  state.tree = make_nested_dicts(2 * kMaxDepth + 2);
  EXPECT_TRUE(expect_round_trip_or_limit_error());
}

TEST_P(RoundTrip, LongNameIsReadableOrRejected) {
  state.tree.add(Node::string(std::string(4096, 'a')), add_tensor());
  EXPECT_FALSE(expect_round_trip_or_limit_error());
  state.tree.add(Node::string(std::string(5000, 'b')), add_tensor());
  EXPECT_EQ(expect_round_trip_or_limit_error(), GetParam() == "dcp");
}

TEST_P(RoundTrip, TooManyDimensionsAreRejected) {
  state.tree.add(Node::string("w"), add_tensor({"int32", 4}, Dims(64, 1)));
  EXPECT_EQ(expect_round_trip_or_limit_error(), GetParam() == "hdf5");
  state.tree.add(Node::string("v"), add_tensor({"int32", 4}, Dims(65, 1)));
  EXPECT_TRUE(expect_round_trip_or_limit_error());
}

// The readers of pickles bound the total size of all full names by the size of the file.
TEST_P(RoundTrip, ManyValuesBelowLongNameAreReadableOrRejected) {
  state.tree.add(Node::string(std::string(4000, 'a')), Node::list(std::vector<Node>(50'000)));
  expect_round_trip_or_limit_error();
}

}  // namespace
}  // namespace ckpt::test
