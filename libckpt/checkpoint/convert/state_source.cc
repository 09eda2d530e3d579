#include "checkpoint/convert/state_source.h"

#include <set>

#include "device/transfer_worker.h"
#include "formats/ranges.h"

namespace ckpt {

// Writers request a few MiB at a time, from their own worker threads.
void StateSource::read(std::span<const Read> reads, const ReadOptions& options) {
  const auto get_view = [&](const Read& read) -> const View& {
    return state_.tensors[read.tensor].views.at(0);
  };
  std::set<Device> devices;
  for (const Read& read : reads) {
    check_read(read, tensor(read.tensor));
    devices.insert({get_view(read).device, read.into.device});
  }
  run_transfers(1, devices, state_.streams, options.on_progress,
                [&](size_t /*task*/, TransferWorker& worker) {
                  for (const Read& read : reads) {
                    worker.copy(get_view(read).slice(read.into.box), read.into);
                  }
                });
}

}  // namespace ckpt
