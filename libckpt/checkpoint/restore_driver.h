// The sequence of steps of a restore. Python and TrainState each implement a RestoreAdapter.
#pragma once

#include <functional>
#include <span>

#include "checkpoint/restore.h"

namespace ckpt {

/// Collective. Performs `copies` from the checkpoint into `targets`.
using TensorReader = std::function<void(const State& targets, std::span<const TensorCopy> copies)>;

/// Saved elements in a staging buffer, to be converted into a part of a target tensor.
struct CastRegion {
  TensorId target = 0;
  size_t view_index = 0;  ///< An index into the target's views.
  Box box;                ///< A part of that view's box, in global coordinates.
  DType saved_dtype;
  int64_t staging_offset = 0;  ///< In bytes. The elements are in row-major order.
};

/// The operations that need a tensor library or the caller's objects, in call order.
///
/// prepare_changes() and apply_changes() return the names that the plan lists as restored, but that
/// the objects found `missing`, `unexpected` or `skipped`.
class RestoreAdapter {
 public:
  virtual ~RestoreAdapter() = default;

  /// Allocates the tensors of `plan.changes`, and calls `read` exactly once to fill them.
  virtual void allocate_tensors(const RestorePlan& plan, const TensorReader& read) = 0;

  /// Builds and checks the new values. It may only make changes that roll_back() undoes.
  virtual RestoreReport prepare_changes(const RestorePlan& plan) = 0;

  /// Called if any rank fails before the first tensor is filled.
  virtual void roll_back() = 0;

  /// Notifies autograd that the targets of `copies` were modified.
  virtual void mark_written(std::span<const TensorCopy> copies) = 0;

  /// Returns a staging buffer for casts to `device`, on it or on the host. Frees the previous one.
  virtual View allocate_staging(Device device, int64_t byte_count) = 0;

  /// Converts from the staging buffer, on its device. Returns when the buffer may be reused.
  virtual void convert_regions(std::span<const CastRegion> regions) = 0;

  virtual RestoreReport apply_changes() = 0;
};

struct RestoreRequest {
  Source& source;
  const State& target;
  MatchOptions options;
  Sharing sharing{};
  /// Called with the report before the restore is committed. May throw to cancel it.
  std::function<void(const RestoreReport&)> check{};
};

/// Collective. Either makes the target equal to the checkpoint, or throws with nothing changed, or
/// throws an error that says that the state is partly overwritten. The caller then calls the
/// coordinator's finish() or fail().
RestoreReport run_restore(const RestoreRequest& request, RestoreAdapter& adapter,
                          Coordinator& coordinator);

}  // namespace ckpt
