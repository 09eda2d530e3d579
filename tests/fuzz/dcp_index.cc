// Fuzzes the parser of a DCP directory's .metadata file.
#include "formats/dcp/dcp_tree.h"
#include "fuzz_support.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace ckpt::torch_format;
  const std::string pickle(reinterpret_cast<const char*>(data), size);
  return ckpt::fuzz::run_ignoring_errors([&] {
    AllocationLimit allocation_limit;
    DcpTree tree(allocation_limit);
    for (const DcpItem& item : read_dcp_index(pickle, allocation_limit)) tree.insert(item, {});
    tree.finish();
    relocate_dcp_items(pickle, [](DcpStorageInfo& location) { location.file = "moved"; });
  });
}
