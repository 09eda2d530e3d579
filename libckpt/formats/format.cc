#include "formats/format.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "base/strings.h"
#include "base/throw_error.h"
#include "formats/hdf5/hdf5_format.h"
#include "formats/native/native_source.h"
#include "formats/safetensors/safetensors.h"
#include "formats/training/training_directory.h"
#include "storage/file_bytes.h"

namespace ckpt {

PathProbe::PathProbe(Storage& storage, Path path)
    : storage(storage), path(std::move(path)), type(storage.get_file_type(this->path)) {
  if (type == FileType::kDirectory) {
    names = storage.list_directory(this->path);
    std::ranges::sort(names);
  } else if (type == FileType::kFile && (file = storage.open(this->path))) {
    size = file->size();
    head = read_bytes(*file, 0, kHeadBytes);
  }
}

PathProbe::PathProbe(Storage& storage, Path path, std::string_view name)
    : storage(storage),
      path(std::move(path)),
      type(FileType::kDirectory),
      names{std::string(name)} {}

bool PathProbe::contains(std::string_view name) const {
  return std::binary_search(names.begin(), names.end(), name);
}

std::span<const Format> get_formats() {
  static const std::vector<Format> all = [] {
    // A safetensors file may start with any bytes, including those of a pickle, so it is tried
    // before the torch formats.
    std::vector<Format> rows = {get_native_format(), safetensors_format()};
    rows.append_range(get_torch_formats());
    rows.insert(rows.end(), {hdf5_format(), index_format(), rank_shards_format(),
                             training_directory_format(), model_directory_format()});
    return rows;
  }();
  return all;
}

const Format& find_output_format(std::string_view name) {
  std::vector<std::string_view> choices;
  for (const Format& format : get_formats()) {
    if (format.write == nullptr) continue;
    if (format.name == name) return format;
    if (!std::ranges::contains(choices, format.name)) choices.push_back(format.name);
  }
  throw_error(ErrorCode::kInvalid, "{} is not a format that libckpt can write. Choose one of {}.",
              quote_string(name), fmt::join(choices, ", "));
}

const Format* detect_format(const PathProbe& probe) {
  if (!probe.file && probe.type != FileType::kDirectory) return nullptr;
  for (const Format& format : get_formats()) {
    if (format.detect != nullptr && format.detect(probe)) return &format;
  }
  return nullptr;
}

}  // namespace ckpt
