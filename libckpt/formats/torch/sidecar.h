// Sidecar metadata: the information that PyTorch's formats cannot represent, such as which dict was
// a module, each rank's values, and which tensors were NumPy arrays. libckpt reads its tree from
// the sidecar; other readers ignore it.
#pragma once

#include <string>
#include <string_view>

#include "formats/torch/decoder.h"
#include "formats/torch/encoder.h"

namespace ckpt::torch_format {

/// Returns "libckpt-<digest of pickle>". If another tool rewrites the main pickle, the name no
/// longer matches and the sidecar is ignored.
std::string make_sidecar_name(std::string_view pickle);

/// Reads the sidecar and finishes `source`. `sidecar` is the pickled tuple (version, ranks, tree,
/// tensors, roles). The tree is encoded as in a manifest, and its tensor nodes index the two lists.
/// An element of `tensors` may be the tuple (DCP item index, device), for which `add_item` adds the
/// tensor.
void read_sidecar(TorchSource& source, AllocationLimit& allocation_limit, const Storages& storages,
                  std::string sidecar, const std::function<Node(int64_t item)>& add_item = {});

/// Returns the pickle that read_sidecar() reads. `items` maps tensors to their DCP item indices.
std::string write_sidecar(Source& source, const StorageKeyCallback& get_storage_key,
                          const std::unordered_map<TensorId, size_t>& items = {});

/// Throws kInvalid if read_sidecar(), starting from `allocation_limit`, would reject a sidecar of
/// `sidecar_bytes` that holds `tree`. write_sidecar() checks this for an unused limit.
void check_sidecar_limits(const Node& tree, size_t sidecar_bytes, AllocationLimit allocation_limit);

}  // namespace ckpt::torch_format
