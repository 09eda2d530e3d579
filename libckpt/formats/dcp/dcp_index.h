// The `.metadata` index of a torch.distributed.checkpoint (DCP) directory.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "formats/torch/common.h"

namespace ckpt::torch_format {

inline constexpr std::string_view kDcpIndexName = ".metadata";

/// The maximum size of an item's dotted name, and of a file name in the index.
inline constexpr size_t kMaxDcpNameBytes = 4096;

/// A byte range of a data file that contains a torch.save zip.
struct DcpStorageInfo {
  std::string file;
  int64_t offset = 0;
  int64_t size = 0;
  bool is_zstd = false;

  bool operator==(const DcpStorageInfo&) const = default;
};

struct DcpItem {
  std::string name;        ///< The components of `path`, joined with dots.
  std::vector<Node> path;  ///< Strings for dicts, and integers for lists.
  std::optional<TensorInfo> tensor{};
  std::vector<Box> boxes{};                 ///< The reader omits empty boxes.
  std::vector<DcpStorageInfo> locations{};  ///< One per box, or one for a non-tensor value.
};

/// Parses an untrusted index. Validates that each item's files are inside the directory.
std::vector<DcpItem> read_dcp_index(std::string pickle, AllocationLimit& allocation_limit);

/// Returns the index with each location updated by `move`. Moved items are uncompressed.
std::string relocate_dcp_items(std::string pickle,
                               const std::function<void(DcpStorageInfo&)>& move);

/// `salt` is stored as the save id, so that the digests of different saves differ.
/// Throws pickle::ParseError if the index exceeds the limits of a pickle.
std::string write_dcp_index(const std::vector<DcpItem>& items, const std::string& salt);

}  // namespace ckpt::torch_format
