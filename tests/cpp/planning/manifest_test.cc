#include <cstring>

#include "planning/index/page.h"
#include "support/generators.h"
#include "support/helpers.h"

namespace ckpt::test {
namespace {

Manifest make_small_manifest() {
  Manifest manifest;
  manifest.tree = Node::dict().add(Node::string("w"), Node::tensor(0));
  manifest.tensors = {{{"int32", 4}, {4, 3}, {Device::host()}}};
  manifest.tensor_layouts = {0};
  manifest.layouts = {
      make_layout(std::vector<Placement>{{{{0, 0}, {2, 3}}, 0}, {{{2, 0}, {2, 3}}, 1}})};
  manifest.parts = {{make_part_name(1, 0), 4096}};
  manifest.pages = {{100, 50}, {150, 50}};
  manifest.value_pages = {0, 1};
  return manifest;
}

std::string recompute_digest(std::string bytes) {
  const Digest digest = compute_digest(bytes.data(), bytes.size() - sizeof digest);
  std::memcpy(bytes.data() + bytes.size() - sizeof digest, &digest, sizeof digest);
  return bytes;
}

TEST(Digest, IsXxh3) {
  // As `printf libckpt | xxhsum -H2` prints it: high half first.
  EXPECT_EQ(compute_digest("libckpt"), (Digest{0xcd35e39d58252a0d, 0x04a8453d94c70473}));
}

TEST(Manifest, NewerVersionIsDistinguishedFromCorruption) {
  std::string bytes = encode_manifest(make_small_manifest());
  bytes[8] = 3;
  EXPECT_EQ(catch_error([&] { decode_manifest(bytes); })->code(), ErrorCode::kDamaged);
  const auto error = catch_error([&] { decode_manifest(recompute_digest(bytes)); });
  EXPECT_EQ(error->code(), ErrorCode::kVersion);
  EXPECT_THAT(error->what(), HasSubstr("format version 3"));
}

TEST(Manifest, PartOutsideDirectoryIsRejected) {
  Manifest manifest = make_small_manifest();
  manifest.parts[0].name = "../" + manifest.parts[0].name;
  EXPECT_EQ(catch_error([&] { decode_manifest(encode_manifest(manifest)); })->code(),
            ErrorCode::kDamaged);
}

TEST(Manifest, MutationWithValidDigestIsRejectedOrInRange) {
  const std::string original = encode_manifest(make_small_manifest());
  for (size_t offset = 0; offset < original.size(); ++offset) {
    for (const int mask : {0x01, 0x10, 0x80, 0xff}) {
      std::string bytes = original;
      bytes[offset] = static_cast<char>(bytes[offset] ^ mask);
      Manifest manifest;
      if (catch_error([&] { manifest = decode_manifest(recompute_digest(bytes)); })) continue;
      for (TensorId id = 0; id < std::ssize(manifest.tensors); ++id) {
        const Dims& shape = manifest.tensors[id].shape;
        for (const Placement& placement :
             find_intersecting(manifest.layout(id), Box::from_shape(shape))) {
          EXPECT_TRUE(is_within_shape(placement.box, shape) &&
                      placement.page < manifest.pages.size());
        }
      }
    }
  }
}

TEST(Page, UnknownCodecThrowsVersionError) {
  const Manifest manifest = make_small_manifest();
  Page page{{{0, {{0, 0}, {2, 3}}, 0}}, {{0, 24}}, {}};
  const auto decode = [&] { decode_page(encode_page(page, {manifest.parts[0].name}), manifest); };
  EXPECT_EQ(catch_error(decode), std::nullopt);
  page.chunks[0].codec = Codec{2};
  EXPECT_EQ(catch_error(decode)->code(), ErrorCode::kVersion);
}

TEST(Layout, IntersectionQueryMatchesLinearScan) {
  EXPECT_TRUE(rc::check([] {
    const Dims shape = any_shape(3, 12);
    std::vector<Placement> placements;
    for (int64_t runs = any_number(1, 3); runs > 0; --runs) {
      ckpt::Run run{{any_box(shape), 100}, {}, static_cast<int32_t>(any_number(-2, 2))};
      for (size_t d = 0; d < shape.size(); ++d) run.step.push_back(any_number(-3, 3));
      for (int i = 0; i < 6 && is_within_shape(run.at(i).box, shape); ++i)
        placements.push_back(run.at(i));
    }
    const Box requested_box = any_box(shape);
    const std::vector<Placement> found = find_intersecting(make_layout(placements), requested_box);
    std::erase_if(placements, [&](const Placement& p) { return !intersect(p.box, requested_box); });
    RC_ASSERT(found == placements);
  }));
}

}  // namespace
}  // namespace ckpt::test
