// Declares the table that `run` generates from the CUDA headers.
#pragma once

namespace simgpu {

/// A driver function, and a CUDA version that introduced or changed its signature.
struct Revision {
  const char* name;
  int version;
};

extern const Revision kRevisions[];  // Ends with a null name.

}  // namespace simgpu
