// The information that safetensors and HDF5 cannot represent, stored as JSON in their metadata: the
// tree with its non-tensor values, and the ties, devices and roles of tensors.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "ckpt/state/source.h"

namespace ckpt {

/// The key of the metadata entry that holds the JSON.
inline constexpr std::string_view kTreeMetadataKey = "libckpt";

struct TreeMetadata {
  struct Entry {
    std::vector<Device> devices;
    Role role = Role::kPlain;
    int64_t tied_to = -1;  ///< An earlier entry with the same tensor.
    std::string name{};    ///< The tensor's name in the file.
  };

  Node tree;                     ///< Its tensor nodes index `tensors`.
  std::vector<Entry> tensors{};  ///< One for each tensor node.
  int ranks = 1;
};

std::string encode_tree_metadata(const TreeMetadata& metadata);

/// Parses untrusted `text`. Throws kDamaged, kInvalid or kVersion with a message that names `path`.
TreeMetadata decode_tree_metadata(std::string_view text, const std::string& path);

/// Returns the stored name component and index of each child of `node`. Unlike
/// list_named_children(), it also names per-rank values and attributes. The members dict of a
/// pickled object has an empty name.
std::vector<std::pair<std::string, size_t>> list_stored_levels(const Node& node);

/// Builds the TreeMetadata of a source, adding one entry for each tensor node that a writer visits.
class TreeMetadataBuilder {
 public:
  /// Reads from `source` the buffers that pack_rank_buffers() moves into the metadata.
  explicit TreeMetadataBuilder(Source& source);

  [[nodiscard]] TreeMetadata& metadata() { return metadata_; }

  /// Adds and returns the entry for `node`, which must be in metadata().tree.
  const TreeMetadata::Entry& add(Node& node, std::string name);

  /// For each entry, the tensor in the source.
  std::vector<TensorId> ids;

 private:
  const Source& source_;
  TreeMetadata metadata_;
  std::map<TensorId, int64_t> first_entries_;
};

}  // namespace ckpt
