#include "checkpoint/convert/save_as.h"
#include "checkpoint/train_state/calls.h"
#include "checkpoint/train_state/tensor_library.h"
#include "ckpt/formats/open.h"

namespace ckpt {

SaveInput capture_state(const TrainState& state, bool overlap) {
  Encoder encoder(state.entry(), Encoder::Purpose::kSave);
  SaveInput input{.state = std::move(encoder.state), .owner = encoder.library};
  if (overlap && encoder.library) {
    input.overlapped = find_overlappable_tensors(input.state);
    encoder.library->track_modifications(input);
  }
  return input;
}

void save(const TrainState& state, const Path& path, const SaveOptions& options) {
  const auto coordinator = create_coordinator(options.group, format_operation_name("save", path));
  SaveInput input =
      coordinator->run_or_abort([&] { return capture_state(state, /*overlap=*/false); });
  Device local_device;
  for (const Tensor& tensor : input.state.tensors) {
    if (!local_device.is_gpu()) local_device = tensor.info.device();
  }
  const std::unique_ptr<Transport> transport =
      make_transport(options.group, /*share_reads=*/options.format == "safetensors", local_device);
  save_in_format(std::move(input.state), path,
                 {options.format,
                  options.compress,
                  {options.include, options.exclude},
                  options.max_shard_bytes,
                  options.drop_tied,
                  transport.get()},
                 *coordinator);
}

PendingSave save_async(const TrainState& state, const Path& path, const SaveAsyncOptions& options) {
  const auto capture = [&] {
    SaveInput input = capture_state(state, options.overlap);
    input.snapshot = options.snapshot;
    input.filter = {options.include, options.exclude};
    return input;
  };
  return save_async(capture, path, options.group,
                    {{.compress = options.compress}, options.max_snapshot_bytes});
}

void wait_copied() {
  if (const std::optional<PendingSave> pending = get_background_save()) pending->wait_copied();
}

}  // namespace ckpt
