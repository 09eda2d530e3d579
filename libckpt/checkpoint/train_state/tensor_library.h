#pragma once

#include <optional>
#include <span>

#include "ckpt/checkpoint/save_async.h"
#include "planning/restore/match.h"

namespace ckpt {

/// The operations that need the library that owns a state's tensors, for one save or restore. It
/// keeps their memory alive.
class TensorLibrary {
 public:
  virtual ~TensorLibrary() = default;

  /// Called for each allocation in order. Returns new memory of `shape`, or nullopt if the
  /// allocation reuses a target tensor.
  virtual std::optional<View> allocate_tensor(const TensorAllocation& allocation,
                                              const DType& dtype, const Dims& shape,
                                              Streams& streams) = 0;

  /// Copies `from`, which is host memory, to `into`, converting the elements to `target_dtype`.
  virtual void convert(const View& from, const DType& saved_dtype, const View& into,
                       const DType& target_dtype) = 0;

  virtual void mark_written(std::span<const TensorCopy> copies) = 0;

  /// Removes from `input.overlapped` the tensors whose modification cannot be detected, and sets
  /// `input.find_changed`.
  virtual void track_modifications(SaveInput& input) = 0;
};

}  // namespace ckpt
