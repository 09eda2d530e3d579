#include "ckpt/doctor/preflight.h"

#include <gmock/gmock.h>
#include <unistd.h>

#include <future>

#include "ckpt/base/error.h"
#include "distributed/launch/host_list.h"
#include "doctor/rendezvous/membership.h"

namespace ckpt::doctor {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

Options make_options(int rank, int size, double seconds) {
  return {.world_size = size,
          .device = "cpu",
          .rank = rank,
          .address = "127.0.0.1",
          .port = 1024 + getpid() % 60000,
          .timeout = Seconds(seconds)};
}

TEST(Preflight, PassesWithAllRanksAndReportsMissingRanks) {
  auto peer = std::async(std::launch::async, [] { return check_launch(make_options(1, 2, 30)); });
  EXPECT_NO_THROW(preflight(make_options(0, 2, 30)));
  EXPECT_TRUE(peer.get().ok());
  try {
    preflight(make_options(1, 3, 0.3));
    ADD_FAILURE();
  } catch (const Error& error) {
    EXPECT_EQ(error.code(), ErrorCode::kLaunch);
    EXPECT_THAT(error.what(), HasSubstr("Missing: ranks 0, 2"));
  }
}

TEST(Membership, ResultForLargeFaultyJobIsBounded) {
  const Options options;
  std::vector<RankInfo> members;
  for (int i = 0; i < 16384; ++i) {
    const std::string host = "node" + std::to_string(i / 8);
    members.push_back({.rank = i / 2 * 2,
                       .world_size = 16384,
                       .host = host,
                       .host_id = host,
                       .gpu = {.index = 0, .uuid = "GPU-0"},
                       .findings = {{"bad_gpu", "Fault " + std::to_string(i), "Fix it."}}});
  }
  const RendezvousResult membership = validate_membership({options, {}, {}}, members, Seconds(1));
  EXPECT_THAT(membership.findings[1].cause,
              AllOf(HasSubstr("Missing: ranks 1, 3, 5"), HasSubstr("8192 in all")));
  EXPECT_EQ(membership.findings.back().code, "shared_gpu");
  EXPECT_LT(encode(membership).size(), 16 << 10);
}

TEST(HostList, ExpandsSlurmRanges) {
  EXPECT_THAT(expand_host_list("gpu[08-10,3],login"),
              ElementsAre("gpu08", "gpu09", "gpu10", "gpu3", "login"));
  EXPECT_THAT(expand_host_list("r[1-2]-n[9-10]"),
              ElementsAre("r1-n9", "r1-n10", "r2-n9", "r2-n10"));
  for (const char* invalid :
       {"", "a[", "a[]", "a[x]", "a[2-1]", "a[0-2147483647]", "a[0-999]b[0-999]"}) {
    EXPECT_THAT(expand_host_list(invalid), IsEmpty()) << invalid;
  }
}

}  // namespace
}  // namespace ckpt::doctor
