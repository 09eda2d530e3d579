// libhdf5, loaded on first use.
#pragma once

#include <hdf5.h>

#include <mutex>
#include <stdexcept>
#include <string>
#include <utility>

namespace ckpt::hdf5 {

// The headers map some of these names to versioned ones, for the fields and the symbols alike.
// clang-format off
#define CKPT_HDF5_FUNCTIONS(X) \
  X(H5open) X(H5dont_atexit) X(H5free_memory) X(H5Idec_ref) X(H5Iget_type) X(H5Eset_auto2) \
  X(H5Ewalk2) X(H5Fopen) X(H5Fcreate) X(H5Fclose) X(H5Gcreate2) X(H5Gget_objinfo) X(H5Literate) \
  X(H5Lcreate_hard) X(H5Oopen) X(H5Aiterate2) X(H5Aopen) X(H5Acreate2) X(H5Aget_type) \
  X(H5Aget_space) X(H5Aread) X(H5Awrite) X(H5Dopen2) X(H5Dcreate2) X(H5Dget_type) X(H5Dget_space) \
  X(H5Dget_create_plist) X(H5Dget_offset) X(H5Dget_storage_size) X(H5Dread) X(H5Dwrite) \
  X(H5Screate_simple) X(H5Sget_simple_extent_type) X(H5Sget_simple_extent_dims) \
  X(H5Sselect_hyperslab) X(H5Pcreate) X(H5Pset_file_locking) X(H5Pset_elink_cb) X(H5Pget_layout) \
  X(H5Pget_external_count) X(H5Pget_nfilters) X(H5Pget_filter2) X(H5Pget_chunk) \
  X(H5Pset_chunk_cache) X(H5Pset_alloc_time) X(H5Pset_fill_time) X(H5Pset_obj_track_times) \
  X(H5Pset_link_creation_order) X(H5Tcopy) X(H5Tcreate) X(H5Tinsert) X(H5Tenum_create) \
  X(H5Tenum_insert) X(H5Tequal) X(H5Tget_class) X(H5Tget_size) X(H5Tget_order) X(H5Tget_sign) \
  X(H5Tget_precision) X(H5Tget_super) X(H5Tget_nmembers) X(H5Tget_member_name) \
  X(H5Tget_member_type) X(H5Tget_member_offset) X(H5Tis_variable_str) X(H5Tset_size) \
  X(H5Tset_order) X(H5Tset_sign) X(H5Tset_fields) X(H5Tset_ebias) X(H5Tset_cset) X(H5Tset_strpad) \
  X(H5Zget_filter_info) X(H5Zregister) X(H5allocate_memory) X(H5get_libversion) X(H5Fget_info2) \
  X(H5Fget_filesize) X(H5Tregister)
#define CKPT_HDF5_CONSTANTS(X) \
  X(H5P_CLS_FILE_ACCESS_ID_g) X(H5P_CLS_FILE_CREATE_ID_g) X(H5P_CLS_GROUP_CREATE_ID_g) \
  X(H5P_CLS_DATASET_ACCESS_ID_g) X(H5P_CLS_DATASET_CREATE_ID_g) X(H5T_STD_U8LE_g) \
  X(H5T_STD_U16LE_g) X(H5T_STD_U32LE_g) X(H5T_STD_U64LE_g) X(H5T_IEEE_F32LE_g) \
  X(H5T_IEEE_F64LE_g) X(H5T_C_S1_g)
// clang-format on

struct Hdf5Api {
#define CKPT_FIELD(name) decltype(&::name) name;  // NOLINT(bugprone-macro-parentheses)
  CKPT_HDF5_FUNCTIONS(CKPT_FIELD)
#undef CKPT_FIELD
#define CKPT_FIELD(name) hid_t name;
  CKPT_HDF5_CONSTANTS(CKPT_FIELD)
#undef CKPT_FIELD
};

/// Loads libhdf5 on first use. Throws kInvalid if it is not installed. The caller must hold an
/// Hdf5Lock while using the result.
const Hdf5Api& get_api();

/// Serializes access to libhdf5, which may have been built without thread safety. Recursive.
class Hdf5Lock {
 public:
  Hdf5Lock();

 private:
  std::unique_lock<std::recursive_mutex> lock_;
};

/// A failed libhdf5 call. The message is the library's error description.
struct Hdf5Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// A failure to decode an object header message, because the library does not know its version.
struct UnknownMessageVersion : Hdf5Error {
  using Hdf5Error::Hdf5Error;
};

[[noreturn]] void throw_hdf5_error();

/// Returns the loaded library's version, such as "1.10.8".
std::string get_library_version();

template <class Result>
Result check(Result result) {
  if (result < 0) throw_hdf5_error();
  return result;
}

/// Owns an HDF5 identifier of any type.
class Handle {
 public:
  Handle() = default;
  /// Takes ownership of `id`. Throws Hdf5Error if it is negative.
  explicit Handle(hid_t id) : id_(check(id)) {}
  Handle(Handle&& other) noexcept : id_(other.release()) {}
  Handle& operator=(Handle other) noexcept {
    std::swap(id_, other.id_);
    return *this;
  }
  ~Handle() {  // NOLINT(bugprone-exception-escape): with an id, the library is loaded already.
    if (id_ >= 0) get_api().H5Idec_ref(id_);
  }

  operator hid_t() const { return id_; }  // NOLINT(google-explicit-constructor)
  hid_t release() { return std::exchange(id_, -1); }

 private:
  hid_t id_ = -1;
};

/// Returns a file access list that disables locking, which many network file systems reject.
Handle make_file_access_list();

Handle open_read_only(const std::string& path);

/// Returns an object access list that rejects external links.
Handle make_object_access_list();

/// Whether the library can decode `filter` without loading a plugin.
bool is_builtin_filter(H5Z_filter_t filter);

}  // namespace ckpt::hdf5
