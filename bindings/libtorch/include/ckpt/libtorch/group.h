// Creates a Group from a c10d job. Reuse the Group: each one opens a separate connection to the
// store, so that a background save and the job do not block each other.
#pragma once

#include <c10/util/intrusive_ptr.h>

#include "ckpt/distributed/coordinator.h"

namespace c10d {
class Backend;
class ProcessGroup;
class Store;
}  // namespace c10d

namespace ckpt {

Group group_of(const c10::intrusive_ptr<c10d::ProcessGroup>& process_group);

/// For a backend such as ProcessGroupGloo or ProcessGroupNCCL, and the store it was created with.
Group group_of(const c10::intrusive_ptr<c10d::Store>& store,
               const c10::intrusive_ptr<c10d::Backend>& backend);

/// Without a process group, reads are not shared: each rank reads all the bytes that it needs.
Group group_of(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size);

}  // namespace ckpt
