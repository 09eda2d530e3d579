#include "formats/hdf5/hdf5_format.h"

#include <algorithm>

#include "base/throw_error.h"
#include "formats/hdf5/mapping.h"
#include "formats/hdf5/values.h"
#include "formats/nodes.h"
#include "state/names.h"
#include "storage/file_bytes.h"

namespace ckpt {
namespace {

bool detect(const PathProbe& probe) {
  constexpr std::string_view kSignature = "\x89HDF\r\n\x1a\n";
  // A user block may precede the superblock, as in MATLAB files.
  for (int64_t at = 0; probe.file && at < probe.size; at = std::max<int64_t>(2 * at, 512)) {
    if (read_bytes(*probe.file, at, kSignature.size()) == kSignature) return true;
  }
  return false;
}

void check_subtree_readable(const Node& node, const std::string& name, const Node& placeholder) {
  if (node == placeholder) {
    throw_error(
        ErrorCode::kInvalid,
        "cannot convert {}: it is an HDF5 dataset of references, sequences or another type that "
        "only HDF5 has. To convert the other entries, {}.",
        format_entry_name(name), get_exclude_hint());
  }
  if (node.kind != Kind::kDict) return;
  for (const Child& child : list_named_children(node, name)) {
    check_subtree_readable(*child.value, child.name, placeholder);
  }
}

}  // namespace

Format hdf5_format() {
  return {"hdf5", {".h5", ".hdf5"}, detect, hdf5::open_file, nullptr, hdf5::write_file};
}

void check_no_unreadable_datasets(const Node& tree) {
  check_subtree_readable(tree, "", hdf5::make_unreadable_placeholder());
}

}  // namespace ckpt
