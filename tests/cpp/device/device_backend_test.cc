// The conformance suite of the DeviceBackend interface. The Gpu instance runs under tests/simgpu or
// on a GPU, with no DeviceLibrary; tests/gpu covers the copies that use one.
#include <dlfcn.h>

#include <cstring>
#include <numeric>

#include "device/cuda/cuda_driver.h"
#include "device/transfer_worker.h"
#include "support/generators.h"
#include "support/helpers.h"

namespace ckpt::test {
namespace {

constexpr int64_t kArenaBytes = 1 << 20;

template <class... Args>
void call_driver(const char* name, Args... args) {
  void* function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  cuda::check(reinterpret_cast<int (*)(Args...)>(function)(args...), name, {0});
}

class DeviceBackends : public ::testing::TestWithParam<int> {
 protected:
  void SetUp() override {
    if (!device.is_gpu()) return;
    void* context = nullptr;
    cuda::check(cuda::get_driver().cuDevicePrimaryCtxRetain(&context, device.index), "open",
                device);
    scope.emplace(device);
    call_driver("cuMemAlloc_v2", &arena, kArenaBytes);
  }

  void copy_arena(void* destination, const void* source) const {
    device.is_gpu() ? call_driver("cuMemcpy", destination, source, kArenaBytes)
                    : static_cast<void>(std::memcpy(destination, source, kArenaBytes));
  }

  // Dimensions in any order, with gaps; if `may_repeat`, some are expanded or overlap.
  [[nodiscard]] View generate_view(bool may_repeat) const {
    View view =
        View::make_dense(arena, Box::from_shape(any_shape(4, 5)), 1 << any_number(0, 4), device);
    std::vector<size_t> order(view.strides.size());
    std::iota(order.begin(), order.end(), 0);
    for (size_t i = 1; i < order.size(); ++i) std::swap(order[i], order[any_number(0, i)]);
    int64_t stride = view.element_size;
    for (const size_t d : order) {
      view.strides[d] = stride *= any_number(1, 2);
      stride *= view.box.shape[d];
      if (may_repeat && any_number(0, 4) == 0)
        view.strides[d] = any_number(0, 1) * view.element_size;
    }
    return view;
  }

  // Returns the arena offset of byte `position` in the view's row-major order.
  static int64_t get_arena_offset(const View& view, int64_t position) {
    int64_t offset = position % view.element_size;
    position /= view.element_size;
    for (size_t d = view.strides.size(); d-- > 0; position /= view.box.shape[d]) {
      offset += position % view.box.shape[d] * view.strides[d];
    }
    return offset;
  }

  void run_on_worker(const std::function<void(TransferWorker&)>& run_task) const {
    run_transfers(1, {device}, {}, {}, [&](size_t, TransferWorker& worker) { run_task(worker); });
  }

  Device device{GetParam()};
  std::optional<cuda::ContextScope> scope;
  std::vector<std::byte> host = std::vector<std::byte>(kArenaBytes);
  std::byte* arena = host.data();
};

INSTANTIATE_TEST_SUITE_P(Host, DeviceBackends, ::testing::Values(-1));
INSTANTIATE_TEST_SUITE_P(Gpu, DeviceBackends, ::testing::Values(0));

TEST_P(DeviceBackends, GatherOfAnyRangeReturnsRowMajorBytes) {
  std::vector<std::byte> pattern(kArenaBytes);
  for (size_t i = 0; i < pattern.size(); ++i) pattern[i] = static_cast<std::byte>(i % 251);
  copy_arena(arena, pattern.data());
  EXPECT_TRUE(rc::check([&] {
    const View view = generate_view(/*may_repeat=*/true);
    const int64_t first = any_number(0, count_elements(view.box.shape) - 1);
    const int64_t size = any_number(1, count_elements(view.box.shape) - first) * view.element_size;
    const int64_t begin = first * view.element_size;
    run_on_worker([&](TransferWorker& worker) {
      worker.gather(view, begin, size, worker.buffer());
      worker.wait();
      for (int64_t i = 0; i < size; ++i)
        RC_ASSERT(worker.buffer()[i] == pattern[get_arena_offset(view, begin + i)]);
    });
  }));
}

TEST_P(DeviceBackends, ScatterModifiesOnlyTheView) {
  EXPECT_TRUE(rc::check([&] {
    const View view = generate_view(/*may_repeat=*/false);
    std::vector<std::byte> expected(kArenaBytes);
    copy_arena(arena, expected.data());
    run_on_worker([&](TransferWorker& worker) {
      for (int64_t i = 0; i < view.bytes(); ++i) {
        expected[get_arena_offset(view, i)] = worker.buffer()[i] =
            static_cast<std::byte>(1 + i % 251);
      }
      worker.scatter(worker.buffer(), view.box, 0, view.bytes(), view);
    });
    std::vector<std::byte> actual(kArenaBytes);
    copy_arena(actual.data(), arena);
    RC_ASSERT(std::memcmp(actual.data(), expected.data(), kArenaBytes) == 0);
  }));
}

TEST_P(DeviceBackends, TransposedScatterAndGatherRoundTrip) {
  EXPECT_TRUE(rc::check([&] {
    const int element_size = 1 << any_number(0, 4);
    View view = View::make_dense(arena, Box::from_shape({any_number(1, 100), any_number(1, 100)}),
                                 element_size, device);
    view.strides = {element_size, (view.box.shape[0] + any_number(0, 3)) * element_size};
    std::vector<std::byte> expected(kArenaBytes);
    copy_arena(arena, expected.data());
    run_on_worker([&](TransferWorker& worker) {
      for (int64_t i = 0; i < view.bytes(); ++i) {
        expected[get_arena_offset(view, i)] = worker.buffer()[i] =
            static_cast<std::byte>(1 + i % 251);
      }
      worker.scatter(worker.buffer(), view.box, 0, view.bytes(), view);
      worker.wait();
      worker.gather(view, 0, view.bytes(), worker.get_scratch_buffer());
      worker.wait();
      RC_ASSERT(std::memcmp(worker.get_scratch_buffer(), worker.buffer(), view.bytes()) == 0);
    });
    std::vector<std::byte> actual(kArenaBytes);
    copy_arena(actual.data(), arena);
    RC_ASSERT(std::memcmp(actual.data(), expected.data(), kArenaBytes) == 0);
  }));
}

}  // namespace
}  // namespace ckpt::test
