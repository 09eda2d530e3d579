// The mapping between a tree and an HDF5 file. Containers are groups, tensors are datasets, ties
// are hard links and scalars are attributes. Tree metadata on the root group records the exact
// tree.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "formats/file_source.h"
#include "formats/hdf5/hdf5_format.h"
#include "formats/tree_metadata.h"

namespace ckpt::hdf5 {

/// Under kHdf5Attribute, the key of the group's own attributes.
inline constexpr std::string_view kSelf = ".";

/// The dataset name for a tree that is a single tensor.
inline constexpr std::string_view kRootTensor = "tensor";

/// Returns the link name and child index of each child of `container` that a group can represent.
std::vector<std::pair<std::string, size_t>> list_link_names(const Node& container);

/// Replaces `tree`, the file's group hierarchy, with the tree from its metadata, filled with the
/// file's current values and tensors. Leaves `tree` as it is if another tool has added or removed
/// groups or datasets. Returns the rank count.
int apply_tree_metadata(Node& tree, FileSource& source);

std::unique_ptr<Source> open_file(const PathProbe& probe);
void write_file(Source& source, WriteTransaction& output, const FormatOptions& options);

}  // namespace ckpt::hdf5
