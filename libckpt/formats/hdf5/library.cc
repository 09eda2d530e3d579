#include "formats/hdf5/library.h"

#include <algorithm>
#include <vector>

#include "base/per_process.h"
#include "base/shared_library.h"
#include "base/strings.h"
#include "base/throw_error.h"
#include "formats/hdf5/lzf.h"

namespace ckpt::hdf5 {
namespace {

Hdf5Api load_api() {
  const SharedLibrary shared_library(CKPT_HDF5, "HDF5 files");
  Hdf5Api library{};
#define CKPT_TEXT(name) #name
#define CKPT_LOAD(name) \
  library.name =        \
      reinterpret_cast<decltype(library.name)>(shared_library.get_symbol(CKPT_TEXT(name)));
  CKPT_HDF5_FUNCTIONS(CKPT_LOAD)
#undef CKPT_LOAD
  library.H5dont_atexit();  // The atexit handler crashes if a file could not be closed.
  library.H5open();
#define CKPT_LOAD(name) library.name = *static_cast<const hid_t*>(shared_library.get_symbol(#name));
  CKPT_HDF5_CONSTANTS(CKPT_LOAD)
  library.H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);
  if (unsigned config = 0; library.H5Zget_filter_info(kLzf, &config) < 0) {
    const H5Z_class2_t lzf{H5Z_CLASS_T_VERS, kLzf, 0, 1, "lzf", nullptr, nullptr, run_lzf_filter};
    library.H5Zregister(&lzf);
  }
  return library;
}

struct LibraryMutex {
  std::recursive_mutex mutex;
};

}  // namespace

const Hdf5Api& get_api() {
  static const Hdf5Api library = load_api();
  return library;
}

Hdf5Lock::Hdf5Lock() : lock_(get_process_singleton<LibraryMutex>().mutex) {
  get_api().H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);
}

void throw_hdf5_error() {
  std::vector<std::string> causes;  // The innermost first.
  const auto add_cause = [](unsigned /*depth*/, const H5E_error2_t* error, void* list) {
    if (error->desc != nullptr)
      static_cast<std::vector<std::string>*>(list)->push_back(error->desc);
    return 0;
  };
  get_api().H5Ewalk2(H5E_DEFAULT, H5E_WALK_UPWARD, add_cause, &causes);
  // The library has no distinct error code for an unknown message version.
  const auto version_cause = std::ranges::find_if(causes, [](const std::string& cause) {
    return cause.starts_with("bad version number for") && cause.contains("message");
  });
  if (version_cause != causes.end()) throw UnknownMessageVersion(escape_string(*version_cause));
  throw Hdf5Error(causes.empty() ? "no reason given" : escape_string(causes[0]));
}

std::string get_library_version() {
  unsigned major = 0;
  unsigned minor = 0;
  unsigned release = 0;
  check(get_api().H5get_libversion(&major, &minor, &release));
  return fmt::format("{}.{}.{}", major, minor, release);
}

Handle make_file_access_list() {
  Handle list(get_api().H5Pcreate(get_api().H5P_CLS_FILE_ACCESS_ID_g));
  check(get_api().H5Pset_file_locking(list, false, true));
  return list;
}

Handle open_read_only(const std::string& path) {
  constexpr unsigned kReadOnly = 0;  // H5F_ACC_RDONLY, whose macro calls into the library.
  return Handle(get_api().H5Fopen(path.c_str(), kReadOnly, make_file_access_list()));
}

Handle make_object_access_list() {
  Handle list(get_api().H5Pcreate(get_api().H5P_CLS_DATASET_ACCESS_ID_g));
  check(get_api().H5Pset_elink_cb(list, [](auto...) { return -1; }, nullptr));
  return list;
}

bool is_builtin_filter(H5Z_filter_t filter) {
  unsigned config = 0;
  return (filter <= H5Z_FILTER_SCALEOFFSET || filter == kLzf) &&
         get_api().H5Zget_filter_info(filter, &config) >= 0;
}

}  // namespace ckpt::hdf5
