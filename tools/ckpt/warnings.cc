#include "warnings.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "base/strings.h"
#include "output.h"
#include "state/names.h"

namespace ckpt::cli {
namespace {

using Tensors = std::vector<NamedTensor>;

void check_gpu_tags(const Source& source, const Tensors& tensors, std::vector<Warning>& warnings) {
  std::set<TensorId> tagged;
  std::set<Device> gpus;
  for (const NamedTensor& tensor : tensors) {
    for (const Device device : source.tensor(tensor.id).devices) {
      if (!device.is_gpu()) continue;
      tagged.insert(tensor.id);
      gpus.insert(device);
    }
  }
  const std::string& format = source.info().format;
  // Only the upstream loaders of these formats use the device tags.
  if (tagged.empty() || (format != "torch" && format != "libtorch")) return;
  warnings.push_back(
      {"gpu_tags",
       fmt::format(
           "{} tagged with a GPU ({}). A plain torch.load opens that GPU on every rank, "
           "and fails without it. Use libckpt.restore, or "
           "`ckpt remap IN OUT --map 'cuda:*=cpu'`.",
           tagged.size() == 1 ? "1 tensor is" : fmt::format("{} tensors are", tagged.size()),
           format_devices({gpus.begin(), gpus.end()}))});
}

// If the optimizer identifies parameters only by index, its state is compared with all tensors of
// the same shape.
void check_optimizer_devices(const Source& source, const Tensors& tensors,
                             std::vector<Warning>& warnings) {
  std::map<std::string_view, std::set<Device>> by_name;
  std::map<Dims, std::set<Device>> by_shape;
  for (const NamedTensor& tensor : tensors) {
    const TensorInfo& info = source.tensor(tensor.id);
    if (info.role == Role::kOptimizerState || info.role == Role::kHostOnly) continue;
    by_name[tensor.name].insert(info.devices.begin(), info.devices.end());
    by_shape[info.shape].insert(info.devices.begin(), info.devices.end());
  }
  std::vector<std::string> device_mismatches;
  std::vector<std::string> counters;
  for (const NamedTensor& tensor : tensors) {
    const TensorInfo& info = source.tensor(tensor.id);
    if (info.role == Role::kHostOnly && info.device().is_gpu()) counters.push_back(tensor.name);
    const bool offloaded =
        info.role == Role::kHostOnly && !tensor.parameter.empty() && !info.shape.empty();
    if (!offloaded &&
        (info.role != Role::kOptimizerState || (info.shape.empty() && tensor.parameter.empty()))) {
      continue;
    }
    const std::set<Device>& parameter_devices =
        tensor.parameter.empty() ? by_shape[info.shape] : by_name[tensor.parameter];
    if (!parameter_devices.empty() && !parameter_devices.contains(info.device())) {
      device_mismatches.push_back(fmt::format("{} is on {}, and its parameter on {}",
                                              quote_string(tensor.name), info.device().name(),
                                              parameter_devices.begin()->name()));
    }
  }
  if (!device_mismatches.empty()) {
    warnings.push_back(
        {"moment_device",
         fmt::format(
             "optimizer state is on another device than its parameter, in {}: {}. "
             "Unless it was offloaded on purpose, the first optimizer step after loading fails.",
             pluralize(std::ssize(device_mismatches), "tensor"), device_mismatches[0])});
  }
  if (!counters.empty()) {
    warnings.push_back(
        {"counter_device",
         fmt::format("step counters or RNG states that belong on the CPU are tagged with a "
                     "GPU: {}. libckpt keeps them on the CPU.",
                     format_names(counters))});
  }
}

// "module." matches only at the start of a key, because a submodule may have that name.
void check_wrapper_prefixes(const Tensors& tensors, std::vector<Warning>& warnings) {
  for (const std::string prefix :
       {"module.", "_orig_mod.", "_fsdp_wrapped_module.", "_checkpoint_wrapped_module."}) {
    std::vector<std::string> names;
    for (const NamedTensor& tensor : tensors) {
      const std::string name = '/' + tensor.name;
      if (name.contains('/' + prefix) || (prefix[0] == '_' && name.contains('.' + prefix))) {
        names.push_back(tensor.name);
      }
    }
    if (names.empty()) continue;
    warnings.push_back(
        {"wrapper_prefix",
         fmt::format(
             "the wrapper prefix {} is in {}, such as {}. A plain load_state_dict "
             "into the unwrapped model fails. Use libckpt.restore, or `ckpt convert --rename`.",
             quote_string(prefix), pluralize(std::ssize(names), "name"),
             format_entry_name(names[0]))});
  }
}

}  // namespace

std::vector<Warning> find_warnings(Source& source) {
  const Tensors tensors = list_tensors(source);
  std::vector<Warning> warnings;
  check_gpu_tags(source, tensors, warnings);
  check_optimizer_devices(source, tensors, warnings);
  check_wrapper_prefixes(tensors, warnings);
  return warnings;
}

}  // namespace ckpt::cli
