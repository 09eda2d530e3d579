// Conversions between HDF5 types and DType, following the conventions of h5py.
#pragma once

#include <optional>

#include "ckpt/base/dtype.h"
#include "ckpt/tensor/box.h"
#include "formats/hdf5/library.h"

namespace ckpt::hdf5 {

/// The attribute that names the dtype of a dataset that is stored as unsigned integers because HDF5
/// lacks the type.
inline constexpr const char* kDtypeAttribute = "libckpt.dtype";

struct Element {
  DType dtype;
  int swap_width = 0;      ///< The word size if big-endian, else 0.
  bool is_padded = false;  ///< Some of its bits are unused, so only the library can read it.
};

/// Returns nullopt if `type` has no tensor dtype.
std::optional<Element> to_element(hid_t type);

/// Returns the little-endian HDF5 type for `dtype`, or nullopt if there is none.
std::optional<Handle> make_type(const DType& dtype);

/// Returns a fixed-length string type of `size` bytes, or variable-length UTF-8 for H5T_VARIABLE.
Handle make_string_type(size_t size);

/// Returns nullopt for a null dataspace.
std::optional<Dims> get_shape(hid_t space);

Handle make_dataspace(const Dims& shape);

std::string get_member_name(hid_t type, unsigned index);

}  // namespace ckpt::hdf5
