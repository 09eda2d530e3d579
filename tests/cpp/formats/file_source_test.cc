#include "formats/file_source.h"

#include <zlib.h>

#include <algorithm>
#include <atomic>

#include "support/generators.h"
#include "support/helpers.h"

namespace ckpt::test {
namespace {

std::string to_bytes(const IndexTensor& counting) {
  return {reinterpret_cast<const char*>(counting.values.data()), 4 * counting.values.size()};
}

// Without zlib's own header and trailer.
std::string deflate_bytes(const std::string& bytes) {
  uLongf size = compressBound(bytes.size());
  std::string compressed(size, '\0');
  compress2(reinterpret_cast<Bytef*>(compressed.data()), &size,
            reinterpret_cast<const Bytef*>(bytes.data()), bytes.size(), 1);
  return compressed.substr(2, size - 6);
}

// {"w": a view of the blob}, whose CRC is that of `intact_bytes`.
std::unique_ptr<FileSource> make_source(const std::string& intact_bytes, const std::string& stored,
                                        const FileChunk& chunk, bool is_deflated = false) {
  auto source = std::make_unique<FileSource>(PathProbe(get_default_storage(), "/nowhere"), "test");
  source->blobs().add({0, 0, std::ssize(intact_bytes), "blob",
                       compute_crc32(std::as_bytes(std::span(intact_bytes))),
                       is_deflated ? std::ssize(stored) : -1,
                       make_memory_file(std::make_shared<std::string>(stored))});
  const TensorId id = source->add_tensor({{"int32", 4}, chunk.box.shape, {}}, {chunk}, "w");
  source->finish(Node::dict().add(Node::string("w"), Node::tensor(id)));
  return source;
}

TEST(FileSource, AnyStridesAndByteOrderReadCorrectly) {
  const IndexTensor storage({3 << 20});
  std::string big_endian = to_bytes(storage);
  for (auto at = big_endian.begin(); at != big_endian.end(); at += 4) std::reverse(at, at + 4);
  const std::array stored = {to_bytes(storage), big_endian};
  EXPECT_TRUE(rc::check([&] {
    const Dims shape = any_shape(3, 90);
    const bool is_big_endian = any_number(0, 1) == 1;
    FileChunk chunk{Box::from_shape(shape), 0, 4 * any_number(0, 9), {}, is_big_endian ? 4 : 0};
    for (size_t d = 0; d < shape.size(); ++d) {
      chunk.strides.push_back(4 * *rc::gen::element<int64_t>(0, 1, 2, 90, 1500, 11000));
    }
    const Box box = any_box(shape);
    std::vector<int32_t> expected;
    for (int64_t i = 0; i < count_elements(box.shape); ++i) {
      int64_t offset = chunk.offset;
      for (int64_t d = std::ssize(shape), rest = i; d-- > 0; rest /= box.shape[d]) {
        offset += (box.offset[d] + rest % box.shape[d]) * chunk.strides[d];
      }
      expected.push_back(static_cast<int32_t>(offset / 4));
    }
    RC_ASSERT(read_test_tensor(*make_source(stored[is_big_endian], stored[is_big_endian], chunk),
                               box) == expected);
  }));
}

// Without a CRC, the gaps between the rows of a slice are skipped.
TEST(FileSource, ColumnSliceReadsOnlyItsElements) {
  const IndexTensor tensor_data({300, 4000});
  auto bytes = std::make_shared<const std::string>(to_bytes(tensor_data));
  std::atomic<int> read_count = 0;
  FileSource source(PathProbe(get_default_storage(), "/nowhere"), "test");
  source.blobs().add(
      {.size = std::ssize(*bytes), .memory = make_memory_file(std::ssize(*bytes), [&] {
                                     ++read_count;
                                     return bytes;
                                   })});
  const TensorId id = source.add_tensor({{"int32", 4}, tensor_data.shape, {}},
                                        {{Box::from_shape(tensor_data.shape), 0}}, "w");
  source.finish(Node::dict().add(Node::string("w"), Node::tensor(id)));
  const Box columns{{0, 700}, {300, 500}};
  EXPECT_EQ(read_test_tensor(source, columns), tensor_data.at(columns));
  EXPECT_EQ(read_count, 300);
}

TEST(FileSource, DeflatedBytesAreReadInAnyOrder) {
  const IndexTensor tensor_data({1000, 1000});
  const auto source = make_source(to_bytes(tensor_data), deflate_bytes(to_bytes(tensor_data)),
                                  {Box::from_shape(tensor_data.shape), 0}, true);
  for (const int64_t row : {900, 10, 500, 499, 0}) {
    const Box box{{row, 7}, {100, 50}};
    EXPECT_EQ(read_test_tensor(*source, box), tensor_data.at(box));
  }
  EXPECT_EQ(read_test_tensor(*source), tensor_data.values);
  const auto truncated =
      make_source(to_bytes(tensor_data), deflate_bytes(to_bytes(tensor_data)).substr(0, 90000),
                  {Box::from_shape(tensor_data.shape), 0}, true);
  EXPECT_EQ(catch_error([&] { read_test_tensor(*truncated); })->code(), ErrorCode::kDamaged);
}

TEST(FileSource, CorruptBlobFailsEveryRead) {
  const IndexTensor tensor_data({2 << 20});
  std::string corrupt_bytes = to_bytes(tensor_data);
  corrupt_bytes.back() ^= 1;
  const auto source =
      make_source(to_bytes(tensor_data), corrupt_bytes, {Box::from_shape(tensor_data.shape), 0});
  for (int attempt = 0; attempt < 2; ++attempt) {
    EXPECT_THAT(catch_error([&] { read_test_tensor(*source, Box{{5}, {1}}); })->what(),
                HasSubstr("CRC32"));
  }
  EXPECT_EQ(source->verify({}).size(), 1);

  const auto streamed =
      make_source(to_bytes(tensor_data), corrupt_bytes, {Box::from_shape(tensor_data.shape), 0});
  streamed->defer_checksums();
  EXPECT_FALSE(catch_error([&] { read_test_tensor(*streamed, Box{{100}, {(2 << 20) - 100}}); }));
  EXPECT_EQ(catch_error([&] { read_test_tensor(*streamed, Box{{0}, {200}}); })->code(),
            ErrorCode::kDamaged);
}

TEST(FileSource, ViewOutsideBlobIsRejected) {
  const std::string bytes(16, '\0');
  const Box four = Box::from_shape({4});
  for (const FileChunk& chunk :
       {FileChunk{four, 0, 1}, FileChunk{four, 0, -4}, FileChunk{four, 0, 12, {-4}},
        FileChunk{four, 0, 0, {INT64_MAX / 2}}}) {
    EXPECT_EQ(catch_error([&] { make_source(bytes, bytes, chunk); })->code(), ErrorCode::kDamaged);
  }
  const FileChunk repeated{Box::from_shape({int64_t{1} << 40}), 0, 0, {0}};
  EXPECT_THAT(catch_error([&] { make_source(bytes, bytes, repeated); })->what(),
              HasSubstr("limit"));
}

}  // namespace
}  // namespace ckpt::test
