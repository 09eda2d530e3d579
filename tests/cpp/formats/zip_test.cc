#include "ckpt/formats/open.h"
#include "formats/zip/zip_reader.h"
#include "parser_support.h"

namespace ckpt::test {
namespace {

using torch_format::ZipEntry;

std::vector<ZipEntry> parse_zip(const std::string& bytes) {
  const auto file = make_memory_file(std::make_shared<const std::string>(bytes));
  return torch_format::read_zip_directory(*file, {0, 0, std::ssize(bytes)});
}

class Zip : public ::testing::Test {
 protected:
  void SetUp() override {
    State state{Node::dict(), {}, {}};
    state.tree.add(Node::string("w"),
                   state.add(Tensor::from_view(
                       {"uint8", 1}, View::make_dense(elements.data(), Box::from_shape({8}), 1))));
    save_in_format(std::move(state), path, "torch");
    archive = read_test_file(path);
  }

  // Returns the archive with `bytes` at `offset` in the first record that starts with `signature`.
  [[nodiscard]] std::string patch_record(const char* signature, size_t offset,
                                         const std::string& bytes) const {
    return std::string(archive).replace(archive.find(signature) + offset, bytes.size(), bytes);
  }

  TemporaryDirectory directory{"/dev/shm"};
  Path path = directory.path / "archive.pt";
  std::string elements = "elements";
  std::string archive;
};

TEST_F(Zip, WrittenRecordsAreAlignedAndListed) {
  std::map<std::string, std::string> contents;
  for (const auto& [name, blob] : parse_zip(archive)) {
    EXPECT_EQ(blob.offset % 64, 0) << name;
    EXPECT_TRUE(blob.crc32.has_value()) << name;
    contents[name] = archive.substr(blob.offset, blob.size);
  }
  EXPECT_EQ(contents["archive/data/0"], elements);
  EXPECT_EQ(contents["archive/byteorder"], "little");
}

TEST_F(Zip, EveryPrefixIsTruncated) {
  for (size_t size = 0; size < archive.size(); ++size) {
    EXPECT_THAT([&] { parse_zip(archive.substr(0, size)); },
                throws_error(ErrorCode::kDamaged, "truncated"))
        << size;
  }
}

TEST_F(Zip, OutOfRangeFieldsAreCorrupt) {
  const std::pair<std::string, std::string> cases[] = {
      {patch_record("PK\6\7", 8, std::string(8, '\xff')), "zip directory"},  // zip64 record offset.
      {patch_record("PK\6\6", 40, std::string(8, '\xff')), "zip directory"},  // Directory size.
      {patch_record("PK\1\2", 28, "\xff\xff"), "zip directory"},              // Name size.
      {patch_record("PK\1\2", 42, "\xff\xff"), "zip directory"},              // Header offset.
      {patch_record("PK\1\2", 20, "\xff\xff"), "invalid zip entry"},          // Stored size.
      {patch_record("PK\3\4", 28, "\xff\xff"), "invalid zip entry"},          // Extra field size.
  };
  for (const auto& [bytes, substring] : cases) {
    EXPECT_THAT([&] { parse_zip(bytes); }, throws_error(ErrorCode::kDamaged, substring));
  }
}

TEST_F(Zip, EncryptedOrBzip2EntryIsUnsupported) {
  for (const std::string& bytes :
       {patch_record("PK\1\2", 8, "\1"), patch_record("PK\1\2", 10, "\14")}) {
    EXPECT_THAT([&] { parse_zip(bytes); }, throws_error(ErrorCode::kInvalid, "deflate"));
  }
}

TEST_F(Zip, ModifiedTensorDataFailsVerification) {
  write_test_file(path, patch_record("elements", 0, "E"));
  EXPECT_THAT(open(path)->verify({}), ::testing::SizeIs(1));
}

TEST_F(Zip, MutatedTorchFileIsOpenedOrRejected) {
  const auto open_file = [&](const std::string& bytes) {
    write_test_file(path, bytes);
    open(path);
  };
  EXPECT_GT(count_rejected_mutations(archive, open_file), 100);
}

}  // namespace
}  // namespace ckpt::test
