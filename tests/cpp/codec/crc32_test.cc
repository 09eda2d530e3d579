#include "codec/crc32.h"

#include <gtest/gtest.h>
#include <zlib.h>

#include <random>
#include <vector>

namespace ckpt::test {
namespace {

TEST(Crc32, EqualsZlibForAnySizeAlignmentAndPreviousCrc) {
  std::mt19937 random(1);
  std::vector<std::byte> buffer(1 << 20);
  for (std::byte& byte : buffer) byte = static_cast<std::byte>(random());
  // The AVX2 code processes multiples of 9,600 bytes, from 28,800 on.
  for (const size_t size : {0, 1, 9600, 28'799, 28'800, 28'801, 38'399, 38'400, 512 << 10}) {
    for (const size_t offset : {0, 1, 31}) {
      for (const uint32_t previous_crc : {0U, 0x12345678U, UINT32_MAX}) {
        const auto bytes = std::span(buffer).subspan(offset, size);
        EXPECT_EQ(compute_crc32(bytes, previous_crc),
                  crc32_z(previous_crc, reinterpret_cast<const Bytef*>(bytes.data()), size))
            << size << " bytes at offset " << offset << " after the CRC " << previous_crc;
      }
    }
  }
}

}  // namespace
}  // namespace ckpt::test
