#include "planning/save/messages.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <messages_generated.h>

#include "ckpt/base/error.h"
#include "planning/index/tables.h"

namespace ckpt::test {
namespace {

using testing::ElementsAre;
using testing::FieldsAre;

// The structs are copied with memcpy, so a round trip would not detect a wrong field order.
TEST(Messages, SchemaStructsHaveLayoutOfCppTypes) {
  const WriteAssignment assignment{0, {}, {{{1, 2, 3, 4}}, {}}, {{5, 6, 7}}};
  const std::string bytes = encode(assignment);
  const auto& table = get_verified_root<fb::WriteAssignment>(bytes);
  const fb::Region* region = table.replicas()->items()->Get(0);
  EXPECT_THAT((std::array{region->tensor(), region->view(), region->stored_as(), region->box()}),
              ElementsAre(1, 2, 3, 4));
  const fb::ValueAssignment* value = table.values()->Get(0);
  EXPECT_THAT((std::array{value->entry(), value->slot(), value->keys_only()}),
              ElementsAre(5, 6, 7));
}

TEST(Messages, WriteResultRoundTrips) {
  WriteResult result{.part_size = 1, .extra_part_sizes = {2, 3}, .linked_part_count = 1};
  result.pages[2] = {4, 5, 6, {7, 8}};
  const auto decoded = decode<WriteResult>(encode(result));
  EXPECT_THAT(decoded, FieldsAre(1, testing::_, result.extra_part_sizes, 1));
  EXPECT_THAT(decoded.pages[2], FieldsAre(4, 5, 6, Digest{7, 8}));
}

TEST(Messages, TruncatedMessageThrows) {
  const std::string bytes = encode(BeginSaveRequest{});
  EXPECT_THROW(decode<BeginSaveRequest>(bytes.substr(0, bytes.size() / 2)), Error);
}

}  // namespace
}  // namespace ckpt::test
