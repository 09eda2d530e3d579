#include "doctor/checks/gpu_selection.h"

#include <fmt/ranges.h>

#include <array>
#include <cstdlib>
#include <span>

#include "base/device_names.h"
#include "base/strings.h"
#include "base/throw_error.h"
#include "device/cuda/cuda_driver.h"
#include "doctor/checks/check_process.h"
#include "doctor/format_text.h"

namespace ckpt::doctor {
namespace {

Gpu query_gpu(int index) {
  const cuda::Driver& driver = cuda::get_driver();
  const auto check = [&](cuda::Result result) { cuda::check(result, "query", {index}); };
  int handle = 0;
  std::array<char, 96> name{};
  std::array<char, 32> pci_bus_id{};
  std::array<unsigned char, 16> uuid{};
  check(driver.cuDeviceGet(&handle, index));
  check(driver.cuDeviceGetName(name.data(), name.size() - 1, handle));
  check(driver.cuDeviceGetPCIBusId(pci_bus_id.data(), pci_bus_id.size() - 1, handle));
  check(driver.cuDeviceGetUuid(uuid.data(), handle));
  const auto hex = [&](size_t first, size_t count) {
    return fmt::format("{:02x}", fmt::join(std::span(uuid).subspan(first, count), ""));
  };
  return {index, escape_string(name.data()),
          fmt::format("GPU-{}-{}-{}-{}-{}", hex(0, 4), hex(4, 2), hex(6, 2), hex(8, 2), hex(10, 6)),
          escape_string(pci_bus_id.data())};
}

GpuList query_gpus() {
  GpuList list;
  try {
    cuda::get_driver();
    list.driver_failed = true;
    for (int i = 0; i < cuda::get_device_count(); ++i) list.gpus.push_back(query_gpu(i));
    list.driver_failed = false;
  } catch (const Error& error) {
    return {.error_message = error.what(),
            .driver_failed = list.driver_failed || cuda::has_driver_init_failed()};
  }
  return list;
}

std::string format_visible_devices() {
  const char* value = std::getenv("CUDA_VISIBLE_DEVICES");
  return value == nullptr
             ? "CUDA_VISIBLE_DEVICES is not set"
             : "CUDA_VISIBLE_DEVICES=" + quote_string(std::string(value).substr(0, 400));
}

GpuSelection diagnose_no_gpus(const LaunchInfo& launch, DeviceRequest request,
                              const GpuList& list) {
  GpuSelection selection{.text = "none is visible, so this is treated as a CPU job"};
  const bool slurm_allocated_gpus = launch.launchers.slurm && launch.launchers.slurm->has_gpus;
  if (request.kind == DeviceRequest::kAuto && !list.driver_failed && !slurm_allocated_gpus) {
    return selection;
  }
  selection.text = "none is visible";
  selection.findings.push_back(
      {"no_gpu",
       fmt::format("No GPU is visible{} ({}); {}",
                   slurm_allocated_gpus ? ", though Slurm gave the job some" : "",
                   format_visible_devices(), list.error_message),
       "Check nvidia-smi on this node. Ask for GPUs (in Slurm, --gpus-per-node), and pass them to "
       "a container with Apptainer's --nv or Docker's --gpus.",
       request.kind == DeviceRequest::kGpu});
  return selection;
}

}  // namespace

DeviceRequest parse_device(const std::string& device) {
  const std::string name = normalize_device_name(device);
  if (name == "auto") return {DeviceRequest::kAuto};
  if (name == "cuda") return {DeviceRequest::kGpu};
  const std::optional<Device> parsed = parse_device_name(name);
  if (!parsed) {
    throw_error(ErrorCode::kInvalid,
                "the device is {}. Give auto, cpu, cuda or one such as cuda:1.",
                quote_string(device));
  }
  return parsed->is_gpu() ? DeviceRequest{DeviceRequest::kGpu, parsed->index}
                          : DeviceRequest{DeviceRequest::kCpu};
}

std::optional<GpuList> list_gpus(Time deadline, const std::function<void()>& interrupt) {
  switch (cuda::get_status()) {
    case cuda::Status::kNoDriver:
      return GpuList{.error_message = "there is no NVIDIA driver (libcuda.so.1)."};
    case cuda::Status::kStarted:
      return query_gpus();
    case cuda::Status::kNotStarted:
      break;
  }
  // Query in a child: after cuInit(), the caller could neither fork nor change
  // CUDA_VISIBLE_DEVICES.
  const StepResult result = run_in_subprocess(
      [] { return StepResult{.data = encode(query_gpus())}; }, deadline, interrupt);
  if (result.state == StepResult::kStalled) return std::nullopt;
  return decode<GpuList>(result.data)
      .value_or(GpuList{.error_message = result.text, .driver_failed = true});
}

GpuSelection select_gpu(const LaunchInfo& launch, DeviceRequest request, const GpuList& list) {
  if (request.kind == DeviceRequest::kCpu) return {.text = "none is used"};
  const int count = static_cast<int>(list.gpus.size());
  if (count == 0) return diagnose_no_gpus(launch, request, list);
  const auto select = [&](int index) {
    return GpuSelection{.gpu = list.gpus[index],
                        .text = fmt::format("{}, of {} visible", list.gpus[index].text(), count)};
  };
  const auto reject = [&](const std::string& requirement) {
    const bool slurm = launch.launchers.slurm.has_value();
    return GpuSelection{
        .findings = {{"too_few_gpus",
                      fmt::format("{}, but only {} visible ({}).", requirement,
                                  pluralize(count, "GPU") + (count == 1 ? " is" : " are"),
                                  format_visible_devices()),
                      fmt::format("Start at most {} on each node ({}), or {}. If the job does not "
                                  "use GPUs, check it with the device \"cpu\".",
                                  pluralize(count, "rank"),
                                  launch.launcher == Launcher::kSrun     ? "--ntasks-per-node"
                                  : launch.launcher == Launcher::kMpirun ? "mpirun -N"
                                                                         : "--nproc-per-node",
                                  slurm ? "ask for more GPUs (--gpus-per-node)"
                                        : "make more GPUs visible")}},
        .text = fmt::format("{} visible", count)};
  };
  if (request.index) {
    return *request.index < count ? select(*request.index)
                                  : reject(fmt::format("The device is cuda:{}", *request.index));
  }

  const OptionalEnvInt& local_rank = launch.local_rank;
  const bool has_local_size = launch.local_size.has_value();
  const int64_t local_rank_count = has_local_size ? launch.local_size->value
                                   : local_rank   ? local_rank->value + int64_t{1}
                                                  : 1;
  if (local_rank_count <= count) {
    if (local_rank && local_rank->value < count) return select(local_rank->value);
    if (count == 1 || launch.world_size() == 1) return select(0);
    return {.unknown = true,
            .text = fmt::format("{} are visible, and LOCAL_RANK is not set to select one", count)};
  }
  // Each rank may see only its assigned GPUs. The rendezvous then checks that they are distinct.
  const bool by_slurm =
      launch.in_slurm(Slurm::Role::kTask) && launch.launcher != Launcher::kTorchrun;
  const bool visibility_restricted = by_slurm || std::getenv("CUDA_VISIBLE_DEVICES") != nullptr;
  if ((count == 1 && visibility_restricted) ||
      (launch.launcher == Launcher::kSrun && launch.launchers.slurm->binds_gpus)) {
    return select(0);
  }
  return reject(fmt::format("This node has {}{} ranks ({})", has_local_size ? "" : "at least ",
                            local_rank_count,
                            (has_local_size ? launch.local_size : local_rank)->to_string()));
}

}  // namespace ckpt::doctor
