#pragma once

#include <span>
#include <vector>

#include "ckpt/base/progress.h"
#include "ckpt/tensor/view.h"
#include "codec/digest.h"

namespace ckpt {

/// Returns a digest of each view's elements, for ranks to compare. It does not depend on the view's
/// strides or device.
std::vector<Digest> compute_fingerprints(std::span<const View> views, const Streams& streams,
                                         const ProgressCallback& on_progress);

}  // namespace ckpt
