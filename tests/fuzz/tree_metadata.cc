// The tree metadata JSON of safetensors and HDF5 files. Accepted input must be nameable and must
// round-trip unchanged.
#include "formats/tree_metadata.h"

#include <cstdlib>

#include "state/annotate.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace ckpt;
  TreeMetadata metadata;
  try {
    metadata = decode_tree_metadata({reinterpret_cast<const char*>(data), size}, "input");
  } catch (const Error&) {
    return 0;
  }
  State state{metadata.tree, std::vector<Tensor>(metadata.tensors.size()), {}};
  for (Tensor& tensor : state.tensors) tensor.info.devices = {Device::host()};
  annotate(state);
  if (decode_tree_metadata(encode_tree_metadata(metadata), "output").tree != metadata.tree) {
    std::abort();
  }
  return 0;
}
