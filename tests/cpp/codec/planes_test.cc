#include "codec/planes.h"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <random>
#include <vector>

namespace ckpt::test {
namespace {

using Bytes = std::vector<std::byte>;

// Each byte of an element has an alphabet of its own, from one value to all 256.
Bytes generate_elements(size_t count, const std::vector<int>& alphabets) {
  std::mt19937 random(count);
  Bytes bytes(count * alphabets.size());
  for (size_t i = 0; i < bytes.size(); ++i) {
    bytes[i] = static_cast<std::byte>(random() % alphabets[i % alphabets.size()]);
  }
  return bytes;
}

Bytes compress_block(const Bytes& block, int element_size) {
  Bytes output(block.size()), scratch(block.size());
  output.resize(compress_planes(block, element_size, output.data(), scratch.data()));
  return output;
}

RC_GTEST_PROP(Planes, CompressedBlockRoundTrips, ()) {
  const int size = *rc::gen::element(1, 2, 4, 8, 16);
  const auto alphabets = *rc::gen::container<std::vector<int>>(size, rc::gen::element(1, 5, 256));
  const Bytes block = generate_elements(*rc::gen::inRange(1, 40000), alphabets);
  const Bytes stored = compress_block(block, size);
  RC_ASSERT(stored.size() < block.size());
  if (stored.empty()) return;
  Bytes decompressed(block.size()), scratch(block.size());
  RC_ASSERT(decompress_planes(stored, size, decompressed, scratch.data()));
  RC_ASSERT(decompressed == block);
}

TEST(Planes, RandomPlanesAreStoredUncompressed) {
  EXPECT_TRUE(compress_block(generate_elements(1 << 16, {256, 256}), 2).empty());
  Bytes block =
      generate_elements(1 << 16, {128, 256});  // After the rotation, one plane is constant.
  for (size_t i = 1; i < block.size(); i += 2) block[i] &= std::byte{0x80};
  EXPECT_NEAR(compress_block(block, 2).size(), 1 << 16, 64);
}

TEST(Planes, TruncatedBlockIsRejected) {
  const Bytes block = generate_elements(1000, {256, 5, 1, 5});
  const Bytes stored = compress_block(block, 4);
  ASSERT_FALSE(stored.empty());
  Bytes decompressed(block.size()), scratch(block.size());
  for (size_t size = 0; size < stored.size(); ++size) {
    EXPECT_FALSE(decompress_planes({stored.data(), size}, 4, decompressed, scratch.data())) << size;
  }
}

}  // namespace
}  // namespace ckpt::test
