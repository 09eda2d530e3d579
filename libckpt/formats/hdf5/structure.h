#pragma once

#include <functional>
#include <vector>

#include "ckpt/storage/storage.h"
#include "formats/hdf5/chunked_source.h"

namespace ckpt::hdf5 {

/// The parsed structure of an HDF5 file.
struct Contents {
  Node tree;  ///< The group hierarchy. Its tensor nodes index `datasets`.
  std::vector<Dataset> datasets;
};

/// Parses the file at `path`, calling `progress` for each object. Throws Hdf5Error, or an Error
/// whose message has no subject.
Contents parse_structure(const Path& path, const std::function<void()>& progress);

}  // namespace ckpt::hdf5
