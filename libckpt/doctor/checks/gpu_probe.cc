#include "doctor/checks/gpu_probe.h"

#include <fmt/ranges.h>

#include <charconv>
#include <cstdlib>
#include <vector>

#include "base/throw_error.h"
#include "device/cuda/cuda_driver.h"
#include "doctor/checks/nccl.h"

namespace ckpt::doctor {
namespace {

constexpr size_t kElementCount = 1 << 20;  // Enough for NCCL to use the paths that training uses.
constexpr int kComputeMode = 20;
constexpr int kProhibited = 2;
constexpr int kExclusiveProcess = 3;
constexpr cuda::Result kOutOfMemory = 2;
constexpr cuda::Result kUnavailable = 46;

// Returns integer values that are small enough for every float sum to be exact.
std::vector<float> make_pattern(float factor) {
  std::vector<float> values(kElementCount);
  for (size_t i = 0; i < kElementCount; ++i) values[i] = factor * static_cast<float>(i % 5 + 1);
  return values;
}

int get_rank_factor(int rank) { return rank % 3 + 1; }

class GpuSession {
 public:
  explicit GpuSession(const Gpu& gpu) : device_{gpu.index} {}

  void open() {
    int handle = 0;
    cuda::Handle context = nullptr;
    check(driver_.cuDeviceGet(&handle, device_.index), "find");
    check(driver_.cuDeviceGetAttribute(&compute_mode, kComputeMode, handle), "query");
    check(driver_.cuDevicePrimaryCtxRetain(&context, handle), "open");
    check(driver_.cuCtxPushCurrent(context), "use");
    check(driver_.cuStreamCreate(&stream, cuda::kStreamNonBlocking), "make a stream on");
    check(driver_.cuMemGetInfo(&free_bytes, &total_bytes), "query");
  }

  void* upload(const std::vector<float>& values) {
    void* address = nullptr;
    check(driver_.cuMemAlloc(&address, kElementCount * sizeof(float)), "allocate on");
    check(driver_.cuMemcpyHtoDAsync(address, values.data(), kElementCount * sizeof(float), stream),
          "copy to");
    check(driver_.cuStreamSynchronize(stream), "copy to");
    return address;
  }

  std::vector<float> download(const void* address) {
    std::vector<float> values(kElementCount);
    check(driver_.cuMemcpyDtoHAsync(values.data(), address, kElementCount * sizeof(float), stream),
          "copy from");
    check(driver_.cuStreamSynchronize(stream), "copy from");
    return values;
  }

  cuda::Handle stream = nullptr;
  int compute_mode = 0;
  size_t free_bytes = 0;
  size_t total_bytes = 0;
  cuda::Result last_result = 0;

 private:
  void check(cuda::Result call, std::string_view action) {
    cuda::check(last_result = call, action, device_);
  }

  const cuda::Driver& driver_ = cuda::get_driver();
  Device device_;
};

Finding diagnose_gpu_error(const Gpu& gpu, const GpuSession& session, const std::string& error) {
  if (session.compute_mode == kProhibited) {
    return {"busy_gpu", fmt::format("{} is in the prohibited compute mode; {}", gpu.text(), error),
            "Ask an administrator to run `nvidia-smi -c DEFAULT` for it."};
  }
  if (session.last_result == kUnavailable || session.last_result == kOutOfMemory) {
    return {"busy_gpu",
            fmt::format("{} is busy{}; {}", gpu.text(),
                        session.compute_mode == kExclusiveProcess
                            ? ": it is in exclusive mode, and another process holds it"
                            : "",
                        error),
            "Stop the process that nvidia-smi lists on it, or remove this GPU from "
            "CUDA_VISIBLE_DEVICES."};
  }
  return {"bad_gpu", fmt::format("{} is broken; {}", gpu.text(), error),
          "Remove it from CUDA_VISIBLE_DEVICES or exclude its node (--exclude), and check "
          "`nvidia-smi -q` and dmesg for ECC and Xid errors."};
}

}  // namespace

StepResult probe_gpu(const Gpu& gpu) {
  GpuSession session(gpu);
  try {
    session.open();
    if (session.download(session.upload(make_pattern(1))) != make_pattern(1)) {
      throw_error(ErrorCode::kDevice,
                  "data copied to the GPU and back does not match the original.");
    }
  } catch (const Error& error) {
    return {.findings = {diagnose_gpu_error(gpu, session, error.what())}};
  }
  return {.numbers = {static_cast<double>(session.free_bytes),
                      static_cast<double>(session.total_bytes)}};
}

void probe_nccl(const NcclRank& nccl_rank, const Subprocess::Channel& parent) {
  if (!nccl_rank.peer_to_peer) setenv("NCCL_P2P_DISABLE", "1", 1);
  const Nccl nccl(nccl_rank.library);
  if (!nccl.error_message().empty()) {
    return parent.send(
        encode(StepResult{.state = StepResult::kSkipped, .text = nccl.error_message()}));
  }
  GpuSession session(nccl_rank.gpu);
  session.open();
  const void* local =
      session.upload(make_pattern(static_cast<float>(get_rank_factor(nccl_rank.rank))));
  void* sum = session.upload(make_pattern(0));

  // The ID refers to a thread of the process that created it, so rank 0's child must create it.
  Nccl::Id id = nccl_rank.rank == 0 ? nccl.create_id() : Nccl::Id{};
  parent.send(encode(StepResult{.text = nccl.get_description(),
                                .data = fmt::format("{:02x}", fmt::join(id.bytes, ""))}));
  const std::string hex_id = parent.receive();
  if (hex_id.size() != 2 * sizeof id) return;
  for (size_t i = 0; i < sizeof id; ++i) {
    std::from_chars(&hex_id[2 * i], &hex_id[2 * i + 2], id.bytes[i], 16);
  }
  void* communicator = nccl.init_communicator(id, nccl_rank.rank, nccl_rank.size);
  parent.send(encode(StepResult{}));

  nccl.all_reduce_sum(communicator, local, sum, kElementCount, session.stream);
  int factor = 0;
  for (int rank = 0; rank < nccl_rank.size; ++rank) factor += get_rank_factor(rank);
  if (session.download(sum) != make_pattern(static_cast<float>(factor))) {
    throw_error(ErrorCode::kDevice, "the all-reduce returned a wrong sum.");
  }
  parent.send(encode(StepResult{}));
  (void)parent.receive();  // Other ranks may still be reading this one's buffers.
}

}  // namespace ckpt::doctor
