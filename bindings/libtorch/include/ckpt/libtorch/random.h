#pragma once

#include <ATen/core/Generator.h>

#include "ckpt/checkpoint/entry.h"

namespace ckpt {

/// Represents torch's default generators for the CPU and this rank's GPU. Each rank restores the
/// state that it saved. A rank that did not exist at the save keeps its current state.
struct RNG {};

template <>
struct Adapter<RNG> {
  static Entry entry(RNG rng);
};

template <>
struct Adapter<at::Generator> {
  static Entry entry(const at::Generator& generator);
};

}  // namespace ckpt
