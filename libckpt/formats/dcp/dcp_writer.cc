#include <algorithm>
#include <unordered_set>

#include "codec/digest.h"
#include "formats/dcp/dcp_index.h"
#include "formats/limits.h"
#include "formats/ranges.h"
#include "formats/torch/sidecar.h"
#include "formats/torch/writers.h"
#include "state/names.h"
#include "storage/file_bytes.h"

namespace ckpt::torch_format {
namespace {

bool is_tensor(const Node& node) {
  return node.kind == Kind::kTensor && node.text != "numpy" && node.text != "bytes";
}

// DCP flattens mappings, and lists that contain mappings or tensors. Any other value is pickled as
// one item.
bool is_flattened(const Node& node) {
  if (node.kind == Kind::kDict) return !node.text.ends_with("Namespace");
  return node.kind == Kind::kList && node.text.empty() &&
         std::ranges::any_of(
             node.children, [](const Node& item) { return is_tensor(item) || is_flattened(item); });
}

struct DataFile {
  std::string name;
  ZipWriter zip;
};

class DcpWriter {
 public:
  DcpWriter(Source& source, WriteTransaction& output, int ranks)
      : source_(source), output_(output) {
    for (int rank = 0; rank < ranks; ++rank) {
      files_.push_back(
          {make_unique_dcp_name(output, fmt::format("__{}_0.distcp", rank)), ZipWriter(source)});
    }
  }

  void add_children(const Node& node, const std::string& name) {
    for (const Child& child : list_named_children(node, name)) {
      const Node key = child.subscript();
      path_.push_back(child.key == nullptr || key.kind == Kind::kString
                          ? key
                          : Node::string(to_dotted_name(format_key_name(key))));
      if (is_flattened(*child.value)) {
        add_children(*child.value, child.name);
      } else {
        add_item(*child.value, child.name);
      }
      path_.pop_back();
    }
  }

  void write(const ProgressCallback& on_progress) {
    StorageTable sidecar_storages;
    std::string sidecar = write_sidecar(
        source_,
        [&](TensorId id, const std::string& name) {
          const auto iterator = keys_.find(id);
          return iterator != keys_.end() ? iterator->second
                                         : sidecar_storages.get_storage_key(id, name);
        },
        tensor_items_);
    std::string index;
    std::string sidecar_file;
    for (int attempt = 0; attempt == 0 || output_.is_name_in_use(sidecar_file); ++attempt) {
      index =
          write_dcp_index(items_, fmt::format("{:016x}-{}", compute_digest(sidecar).low, attempt));
      sidecar_file = make_sidecar_name(index) + ".pt";
    }
    // Applies the reader's limits before any file is written.
    AllocationLimit allocation_limit;
    read_dcp_index(index, allocation_limit);
    check_sidecar_limits(source_.tree(), sidecar.size(), allocation_limit);
    for (DataFile& file : files_) file.zip.write(*output_.create_file(file.name), on_progress);
    ZipWriter sidecar_zip(source_);
    sidecar_storages.finish_archive(sidecar_zip, std::move(sidecar));
    sidecar_zip.write(*output_.create_file(sidecar_file), on_progress);
    write_and_close(*output_.create_index_file(std::string(kDcpIndexName)), index);
  }

 private:
  void add_item(const Node& node, const std::string& name) {
    DcpItem item{{}, path_};
    for (const Node& level : path_) {
      item.name += &level == path_.data() ? "" : ".";
      item.name += level.kind == Kind::kInt ? std::to_string(level.number) : level.text;
    }
    if (!pickle::is_utf8(item.name)) throw_unwritable(name, "has a name that is not UTF-8");
    if (item.name.size() > kMaxDcpNameBytes) {
      throw_unwritable(name.substr(0, 100),
                       fmt::format("has a name of {} bytes, and the limit for DCP is {}",
                                   item.name.size(), kMaxDcpNameBytes));
    }
    if (!names_.insert(item.name).second) {
      throw_unwritable(name, "has the same dotted name as another entry");
    }
    if (!is_tensor(node)) {
      item.locations = {store_value(node, name)};
    } else if (const auto [first, is_new] = tensor_items_.try_emplace(node.number, items_.size());
               is_new) {
      store_tensor(node.number, name, item);
    } else {  // Tied tensors share their storage locations.
      const DcpItem& tied = items_[first->second];
      item = {item.name, item.path, tied.tensor, tied.boxes, tied.locations};
    }
    items_.push_back(std::move(item));
  }

  void store_tensor(TensorId id, const std::string& name, DcpItem& item) {
    TensorInfo part = item.tensor.emplace(source_.tensor(id));
    check_dimension_count(part, name);
    part.devices = {Device::host()};
    item.boxes = split_rows(part.shape, std::ssize(files_));
    for (size_t rank = 0; rank < item.boxes.size(); ++rank) {
      const Box& box = item.boxes[rank];
      part.shape = box.shape;
      StorageTable storages;
      Encoder encoder(source_, storages.keys(), pickle::Dialect::kTorch, /*keep_numpy=*/true);
      std::string pickle =
          encoder.write(*encoder.encode_dense_tensor(id, part, /*requires_grad=*/false, name));
      item.locations.push_back(append(files_[rank], storages, std::move(pickle), box));
    }
  }

  DcpStorageInfo store_value(const Node& node, const std::string& name) {
    StorageTable storages;
    Encoder encoder(source_, storages.keys(), pickle::Dialect::kTorch, /*keep_numpy=*/true);
    std::string pickle = encoder.write(*encoder.encode(node, name));
    for (size_t key = 0; key < storages.tensors().size(); ++key) {
      keys_.emplace(storages.tensors()[key].first, fmt::format("{}/{}", items_.size(), key));
    }
    return append(files_[0], storages, std::move(pickle), {});
  }

  static DcpStorageInfo append(DataFile& file, const StorageTable& storages, std::string pickle,
                               const std::optional<Box>& box) {
    const int64_t offset = file.zip.size();
    storages.finish_archive(file.zip, std::move(pickle), box);
    return {file.name, offset, file.zip.size() - offset};
  }

  Source& source_;
  WriteTransaction& output_;
  std::vector<DataFile> files_;
  std::vector<Node> path_;
  std::vector<DcpItem> items_;
  std::unordered_set<std::string> names_;
  std::unordered_map<TensorId, size_t> tensor_items_;
  std::unordered_map<TensorId, std::string> keys_;  // Sidecar keys of storages inside items.
};

}  // namespace

std::string make_unique_dcp_name(const WriteTransaction& output, const std::string& base_name) {
  std::string name = base_name;
  std::ranges::replace(name, '/', '-');
  const std::string stem = Path(name).stem();
  for (int copy = 1; output.is_name_in_use(name); ++copy)
    name = fmt::format("{}-{}.distcp", stem, copy);
  return name;
}

void write_dcp(Source& source, WriteTransaction& output, const FormatOptions& options) {
  const Node tree = make_upstream_tree(source);
  if (tree.kind != Kind::kDict) {
    throw_error(ErrorCode::kInvalid,
                "cannot write DCP: the state is not a dict, which DCP requires. "
                "Choose another format.");
  }
  DcpWriter writer(source, output, std::max(options.ranks, 1));
  writer.add_children(tree, "");
  try {
    writer.write(options.on_progress);
  } catch (const pickle::ParseError& error) {
    throw_unwritable("", error.what());
  }
}

}  // namespace ckpt::torch_format
