#pragma once

#include <dlfcn.h>

#include <filesystem>
#include <string_view>

#include "base/strings.h"
#include "base/throw_error.h"

namespace ckpt {

/// A library that is loaded on first use, because loading it and its dependencies at startup would
/// slow down every program. It is never unloaded.
class SharedLibrary {
 public:
  /// Loads `build_path`, or else a library of the same name on the search path. `feature` completes
  /// the error message "... need the library".
  SharedLibrary(const std::filesystem::path& build_path, std::string_view feature)
      : name_(build_path.filename()), feature_(feature) {
    handle_ = dlopen(build_path.c_str(), RTLD_LAZY | RTLD_LOCAL);
    if (handle_ == nullptr) handle_ = dlopen(name_.c_str(), RTLD_LAZY | RTLD_LOCAL);
    if (handle_ == nullptr) throw_load_error();
  }

  [[nodiscard]] void* get_symbol(const char* symbol_name) const {
    void* address = dlsym(handle_, symbol_name);
    if (address == nullptr) throw_load_error();
    return address;
  }

 private:
  [[noreturn]] void throw_load_error() const {
    throw_error(ErrorCode::kInvalid,
                "{} need the library {}, which cannot be loaded: {}. Install it.", feature_, name_,
                escape_string(dlerror()));
  }

  std::string name_;
  std::string_view feature_;
  void* handle_;
};

}  // namespace ckpt
