// Adapters that save a scheduler's progress under Python's keys. A restore does not change the
// scheduler's constructor arguments; the learning rates are part of the optimizer's state.
#pragma once

#include <torch/optim/schedulers/lr_scheduler.h>
#include <torch/optim/schedulers/reduce_on_plateau_scheduler.h>

#include <concepts>

#include "ckpt/checkpoint/entry.h"

namespace ckpt {

Entry scheduler_entry(torch::optim::LRScheduler& scheduler);
Entry scheduler_entry(torch::optim::ReduceLROnPlateauScheduler& scheduler);

template <class T>
  requires std::derived_from<T, torch::optim::LRScheduler> ||
           std::derived_from<T, torch::optim::ReduceLROnPlateauScheduler>
struct Adapter<T> {
  static Entry entry(T& scheduler) { return scheduler_entry(scheduler); }
};

}  // namespace ckpt
