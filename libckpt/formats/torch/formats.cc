#include "formats/torch/torch_source.h"
#include "formats/torch/writers.h"
#include "formats/zip/zip_reader.h"

namespace ckpt {
namespace torch_format {
namespace {

bool is_zip(const PathProbe& probe) { return probe.head.starts_with(kZipMagic); }

bool is_torch_file(const PathProbe& probe) {
  return is_zip(probe) || is_legacy(probe) || is_tar(probe);
}

template <auto open>
std::unique_ptr<Source> open_source(const PathProbe& probe) {
  return open(probe);
}

template <auto open>
void retag_source(const PathProbe& probe, const Retags& retags, WriteTransaction& output,
                  const ProgressCallback& on_progress) {
  const std::unique_ptr<TorchSource> source = open(probe);
  with_path_context(probe.path, [&] { source->retag(retags, output, on_progress); });
}

}  // namespace

std::unique_ptr<TorchSource> open_file(const PathProbe& probe) {
  if (is_zip(probe)) return open_zip(probe);
  return !is_legacy(probe) && is_tar(probe) ? open_tar(probe) : open_legacy(probe);
}

}  // namespace torch_format

std::vector<Format> get_torch_formats() {
  using namespace torch_format;
  return {
      {"torch",
       {".pt", ".pth", ".bin", ".ckpt"},
       is_torch_file,
       open_source<open_file>,
       nullptr,
       write_torch,
       retag_source<open_file>},
      {.name = "libtorch", .write = write_script},  // Detected and read as "torch".
      {"dcp", {}, is_dcp, open_source<open_dcp>, list_dcp_files, write_dcp, retag_source<open_dcp>},
  };
}

}  // namespace ckpt
