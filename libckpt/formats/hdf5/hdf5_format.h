#pragma once

#include "formats/format.h"

namespace ckpt {

/// The dict attribute that holds HDF5 attributes: the group's under ".", and each dataset's under
/// that dataset's key. A non-tensor value whose key is listed here was stored as a dataset.
inline constexpr std::string_view kHdf5Attribute = "hdf5";

Format hdf5_format();

/// Throws kInvalid if `tree` contains a placeholder for an unreadable dataset.
void check_no_unreadable_datasets(const Node& tree);

}  // namespace ckpt
