#include "planning/restore/device_map.h"

#include "restore_fixture.h"

namespace ckpt::test {
namespace {

using testing::ElementsAre;
using testing::FieldsAre;

// "model/a" and its optimizer state were saved from cuda:1, "model/b" from cuda:0, and the
// host-only "rng" from the host. This process has two GPUs, and cuda:0 is local.
class MapDevices : public testing::Test {
 protected:
  static State make_saved_state() {
    State state = make_model_state({"a", "b"}, Device{1});
    state.tensors[1].info.devices = {Device{0}};
    add_optimizer(state, {{{0}}}, /*has_state=*/true);
    state.tree.add(Node::string("rng"), add_tensor(state, {2}, Role::kHostOnly));
    return state;
  }

  // Returns the devices of "model/a", "model/b", the optimizer state and "rng".
  std::vector<std::string> list_devices(const DeviceMap& map) {
    const LoadPlan plan = map_devices(source_, map, {[] { return 2; }, [] { return Device{0}; }});
    std::vector<std::string> devices;
    devices.reserve(plan.allocations.size());
    for (const TensorAllocation& allocation : plan.allocations)
      devices.push_back(allocation.device.name());
    return devices;
  }

  MetadataSource source_{make_saved_state()};
};

TEST_F(MapDevices, EmptyMapUsesHostWithoutQueryingGpus) {
  EXPECT_THAT(map_devices(source_, {}, {}).allocations,
              testing::AllOf(testing::SizeIs(4), testing::Each(testing::Field(
                                                     &TensorAllocation::device, Device::host()))));
}

TEST_F(MapDevices, HostOnlyTensorsIgnoreRules) {
  EXPECT_THAT(list_devices({{"*", "local"}}), ElementsAre("cuda:0", "cuda:0", "cuda:0", "cpu"));
  EXPECT_THAT(list_devices({{"*", "saved"}}), ElementsAre("cuda:1", "cuda:0", "cuda:1", "cpu"));
}

TEST_F(MapDevices, FirstMatchingRuleWins) {
  EXPECT_THAT(list_devices({{"cuda:0", "meta"}, {"cuda:*", "cuda:0"}}),
              ElementsAre("cuda:0", "meta", "cuda:0", "cpu"));
}

TEST_F(MapDevices, OptimizerStateFollowsParameterUnlessSelected) {
  EXPECT_THAT(list_devices({{"model/a", "cuda:0"}, {"*", "meta"}}),
              ElementsAre("cuda:0", "meta", "cuda:0", "cpu"));
  EXPECT_THAT(list_devices({{"optim/*", "cpu"}, {"*", "cuda:1"}}),
              ElementsAre("cuda:1", "cuda:1", "cpu", "cpu"));
}

TEST_F(MapDevices, InvalidRulesThrow) {
  EXPECT_THAT([&] { list_devices({{"*", "tpu"}}); },
              ThrowsError(ErrorCode::kInvalid, "\"tpu\" is not a target"));
  EXPECT_THAT([&] { list_devices({{"typo/*", "cpu"}}); },
              ThrowsError(ErrorCode::kInvalid, "matches no tensor"));
  EXPECT_THAT([&] { list_devices({{"*", "cuda:2"}}); },
              ThrowsError(ErrorCode::kDevice, "sees 2 GPUs"));
}

TEST_F(MapDevices, RemapReturnsOnlyMatchedTensors) {
  EXPECT_THAT(remap_devices(source_, {{"cuda:1", "cuda:7"}}),
              testing::UnorderedElementsAre(FieldsAre(0, Device{7}), FieldsAre(2, Device{7})));
  EXPECT_THAT([&] { remap_devices(source_, {{"*", "local"}}); },
              ThrowsError(ErrorCode::kInvalid, "cannot tag"));
}

}  // namespace
}  // namespace ckpt::test
