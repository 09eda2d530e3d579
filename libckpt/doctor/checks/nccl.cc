#include "doctor/checks/nccl.h"

#include <dlfcn.h>
#include <link.h>

#include <sstream>

#include "base/environment.h"
#include "base/strings.h"
#include "base/throw_error.h"

namespace ckpt::doctor {
namespace {

namespace fs = std::filesystem;

constexpr const char* kLibrary = "libnccl.so.2";
constexpr int kFloat32 = 7;
constexpr int kSum = 0;

fs::path find_default_library() {
  if (dlopen(kLibrary, RTLD_NOW | RTLD_NOLOAD) != nullptr) return kLibrary;
  std::error_code error;
  std::istringstream directories(get_env_string("LD_LIBRARY_PATH"));
  for (std::string directory; std::getline(directories, directory, ':');) {
    if (fs::exists(fs::path(directory) / kLibrary, error)) return kLibrary;
  }
  for (const fs::path& prefix :
       {fs::read_symlink("/proc/self/exe", error).parent_path().parent_path(),
        fs::path(get_env_string("VIRTUAL_ENV")), fs::path(get_env_string("CONDA_PREFIX"))}) {
    if (prefix.empty()) continue;
    for (const fs::path& python : fs::directory_iterator(prefix / "lib", error)) {
      for (const char* packages : {"site-packages", "dist-packages"}) {
        fs::path library = python / packages / "nvidia/nccl/lib" / kLibrary;
        if (fs::exists(library, error)) return library;
      }
    }
  }
  return kLibrary;
}

}  // namespace

template <class Signature>
Signature* Nccl::find_symbol(const char* name) const {
  return reinterpret_cast<Signature*>(dlsym(library_, name));
}

Nccl::Nccl(const std::optional<fs::path>& library)
    : library_(
          dlopen((library ? fs::absolute(*library) : find_default_library()).c_str(), RTLD_NOW)) {
  bool has_all_symbols = library_ != nullptr;
  for (const char* name : {"ncclGetUniqueId", "ncclCommInitRank", "ncclAllReduce"}) {
    has_all_symbols = has_all_symbols && find_symbol<void()>(name) != nullptr;
  }
  if (!has_all_symbols) error_message_ = escape_string(dlerror());
}

std::string Nccl::get_description() const {
  int version = 0;
  if (auto* get_version = find_symbol<int(int*)>("ncclGetVersion")) get_version(&version);
  link_map* map = nullptr;
  dlinfo(library_, RTLD_DI_LINKMAP, &map);
  const int major_unit = version < 10000 ? 1000 : 10000;  // NCCL 2.9 changed the encoding.
  return fmt::format("NCCL {}.{}.{}, {}", version / major_unit, version % major_unit / 100,
                     version % 100, escape_string(map->l_name));
}

void Nccl::check(int result, const char* call) const {
  if (result == 0) return;
  auto* text = find_symbol<const char*(int)>("ncclGetErrorString");
  auto* get_last_error = find_symbol<const char*(void*)>("ncclGetLastError");
  const std::string detail = get_last_error != nullptr ? get_last_error(nullptr) : "";
  throw_error(ErrorCode::kDevice, "{} failed with NCCL error {}: {}{}.", call, result,
              escape_string(text != nullptr ? text(result) : "unknown"),
              detail.empty() ? "" : "; " + quote_string(detail.substr(0, 500)));
}

Nccl::Id Nccl::create_id() const {
  Id id{};
  check(find_symbol<int(Id*)>("ncclGetUniqueId")(&id), "ncclGetUniqueId");
  return id;
}

void* Nccl::init_communicator(const Id& id, int rank, int size) const {
  void* communicator = nullptr;
  check(find_symbol<int(void**, int, Id, int)>("ncclCommInitRank")(&communicator, size, id, rank),
        "ncclCommInitRank");
  return communicator;
}

void Nccl::all_reduce_sum(void* communicator, const void* input, void* output, size_t count,
                          void* stream) const {
  auto* reduce =
      find_symbol<int(const void*, void*, size_t, int, int, void*, void*)>("ncclAllReduce");
  check(reduce(input, output, count, kFloat32, kSum, communicator, stream), "ncclAllReduce");
}

}  // namespace ckpt::doctor
