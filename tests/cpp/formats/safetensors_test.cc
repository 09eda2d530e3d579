#include "ckpt/formats/open.h"
#include "parser_support.h"

namespace ckpt::test {
namespace {

std::string encode_safetensors(const std::string& header, const std::string& data) {
  const uint64_t size = header.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof size) + header + data;
}

std::string format_header_entry(const std::string& name, const std::string& shape,
                                const std::string& offsets) {
  return '"' + name + R"(":{"dtype":"U8","shape":)" + shape + R"(,"data_offsets":)" + offsets + '}';
}

class Safetensors : public ::testing::Test {
 protected:
  std::unique_ptr<Source> open_bytes(const std::string& bytes) {
    write_test_file(path, bytes);
    return open(path);
  }

  // Opens a file with the header `entries` and 4 bytes of data.
  std::unique_ptr<Source> open_entries(const std::string& entries) {
    return open_bytes(encode_safetensors('{' + entries + '}', "data"));
  }

  TemporaryDirectory directory{"/dev/shm"};
  Path path = directory.path / "model.safetensors";
};

TEST_F(Safetensors, EntriesInAnyOffsetOrderAreRead) {
  const auto source = open_entries(format_header_entry("b", "[3]", "[1,4]") + ',' +
                                   format_header_entry("a", "[]", "[0,1]"));
  std::string elements(3, '\0');
  const Read read{source->tree().find("b")->number,
                  View::make_dense(elements.data(), Box::from_shape({3}), 1), "b"};
  source->read({&read, 1}, {});
  EXPECT_EQ(elements, "ata");
}

TEST_F(Safetensors, MalformedHeaderIsCorrupt) {
  const std::string valid = format_header_entry("w", "[4]", "[0,4]");
  const std::pair<std::string, std::string> cases[] = {
      {R"("w":1)", "no dtype"},
      {format_header_entry("w", "[-4]", "[0,4]"), "no valid shape"},
      {format_header_entry("w", "[4.0]", "[0,4]"), "no valid shape"},
      {format_header_entry("w", "[4]", "[4,0]"), "does not match"},
      {format_header_entry("w", "[4]", "[0]"), "does not match"},
      {format_header_entry("w", "[4611686018427387905,4]", "[0,4]"), "does not match"},
      {format_header_entry("w", "[4]", "[9223372036854775803,9223372036854775807]"), "truncated"},
      {format_header_entry("w", "[3]", "[1,4]"), "no tensor covers"},
      {valid + ',' + format_header_entry("v", "[1]", "[3,4]"), "overlap"},
      {valid + ',' + valid, "twice"},
      {valid + R"(,"__metadata__":{"libckpt":"{}"})", "malformed"},
  };
  for (const auto& [entries, substring] : cases) {
    EXPECT_THAT([&] { open_entries(entries); }, throws_error(ErrorCode::kDamaged, substring))
        << entries;
  }
}

TEST_F(Safetensors, LongArrayIsRejectedBeforeParsing) {
  EXPECT_THAT([&] { open_entries(R"("w":{"shape":[)" + std::string(2000, ',')); },
              throws_error(ErrorCode::kInvalid, "limit of 1024 items"));
}

TEST_F(Safetensors, MutatedFileWithTreeMetadataIsOpenedOrRejected) {
  int32_t element = 7;
  State state{Node::dict(), {}, {}};
  const Node tensor = state.add(
      Tensor::from_view({"int32", 4}, View::make_dense(&element, Box::from_shape({1}), 4)));
  state.tree.add(Node::integer(1), Node::list({tensor, Node{Kind::kBytes, 0, "\xff"}}));
  save_in_format(std::move(state), path, "safetensors");
  EXPECT_GT(count_rejected_mutations(read_test_file(path),
                                     [&](const std::string& bytes) { open_bytes(bytes); }),
            100);
}

}  // namespace
}  // namespace ckpt::test
