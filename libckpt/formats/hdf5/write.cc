// libhdf5 writes the file's structure to a sparse skeleton file. Its bytes and the tensor data are
// then written through a FilePlan, as for other formats.
#include <algorithm>
#include <unordered_map>

#include "base/strings.h"
#include "base/throw_error.h"
#include "formats/file_plan.h"
#include "formats/hdf5/mapping.h"
#include "formats/hdf5/structure.h"
#include "formats/hdf5/types.h"
#include "formats/hdf5/values.h"
#include "formats/nodes.h"
#include "state/names.h"

namespace ckpt::hdf5 {
namespace {

constexpr unsigned kExclusive = 4;  // H5F_ACC_EXCL, whose macro calls into the library.

// Beyond these limits, non-tensor values are stored only in the tree metadata, because libhdf5 is
// slow with many attributes.
constexpr int64_t kMaxValueGroups = 1 << 16;
constexpr size_t kMaxScalarAttributes = 256;
constexpr size_t kMaxAttributeNameBytes = 1024;

struct TensorLocation {
  int64_t offset;
  TensorId tensor;
  std::string name;
};

Handle make_creation_list(hid_t list_class) {
  Handle list(get_api().H5Pcreate(list_class));
  check(get_api().H5Pset_obj_track_times(list, false));
  if (list_class == get_api().H5P_CLS_DATASET_CREATE_ID_g) return list;
  check(get_api().H5Pset_link_creation_order(list, H5P_CRT_ORDER_TRACKED | H5P_CRT_ORDER_INDEXED));
  return list;
}

void write_attribute(hid_t object, const std::string& name, const Node& value) {
  write_value(value, [&](hid_t type, hid_t space, const void* memory) {
    const Handle attribute(
        get_api().H5Acreate2(object, name.c_str(), type, space, H5P_DEFAULT, H5P_DEFAULT));
    check(get_api().H5Awrite(attribute, type, memory));
  });
}

void write_attributes(hid_t object, const Node* dict) {
  for (size_t i = 1; dict != nullptr && i < dict->children.size(); i += 2) {
    write_attribute(object, dict->children[i - 1].text, dict->children[i]);
  }
}

// Applies the reader's limits to the skeleton, before any tensor is written.
void check_is_readable(const Path& skeleton_path) {
  try {
    parse_structure(skeleton_path, [] {});
  } catch (const Error& error) {
    throw_error(ErrorCode::kInvalid,
                "cannot write the state as HDF5: it {}. Choose another format.", error.what());
  }
}

class SkeletonWriter {
 public:
  SkeletonWriter(const Source& source, TreeMetadataBuilder& metadata_builder, const Path& path)
      : source_(source),
        metadata_builder_(metadata_builder),
        file_(get_api().H5Fcreate(path.c_str(), kExclusive,
                                  make_creation_list(get_api().H5P_CLS_FILE_CREATE_ID_g),
                                  make_file_access_list())) {
    check(get_api().H5Pset_alloc_time(tensor_creation_list_, H5D_ALLOC_TIME_EARLY));
    check(get_api().H5Pset_fill_time(tensor_creation_list_, H5D_FILL_TIME_NEVER));
  }

  std::vector<TensorLocation> process_file() {
    Node& tree = metadata_builder_.metadata().tree;
    if (tree.unwrap_objects().kind == Kind::kTensor) {
      add(file_, std::string(kRootTensor), tree, std::string(kRootTensor), nullptr);
    } else {
      fill_group(file_, tree, "");
    }
    write_attribute(file_, std::string(kTreeMetadataKey),
                    Node::string(encode_tree_metadata(metadata_builder_.metadata())));
    check(get_api().H5Fclose(file_.release()));
    std::ranges::sort(locations_, {}, &TensorLocation::offset);
    return std::move(locations_);
  }

 private:
  void fill_group(hid_t group, Node& node, const std::string& path) {
    if (node.kind == Kind::kObject) return fill_group(group, node.children[0], path);
    if (node.kind != Kind::kDict && is_plain(node)) return;
    std::unordered_map<std::string_view, const Node*> hdf5_attributes;
    const Node* attribute_dict = node.find(Node::attribute(kHdf5Attribute));
    for (size_t i = 1; attribute_dict != nullptr && i < attribute_dict->children.size(); i += 2) {
      hdf5_attributes[attribute_dict->children[i - 1].text] = &attribute_dict->children[i];
    }
    const Node* group_attributes = hdf5_attributes[kSelf];
    write_attributes(group, group_attributes);
    size_t scalars = 0;
    for (const auto& [name, index] : list_link_names(node)) {
      Node& child = node.children[index];
      const auto iterator = hdf5_attributes.find(name);
      if (iterator != hdf5_attributes.end() || child.kind > Kind::kString) {
        add(group, name, child, join(path, name),
            iterator != hdf5_attributes.end() ? iterator->second : nullptr);
      } else if (node.kind == Kind::kDict && ++scalars <= kMaxScalarAttributes &&
                 name.size() <= kMaxAttributeNameBytes && name != kTreeMetadataKey &&
                 (group_attributes == nullptr || group_attributes->find(name) == nullptr)) {
        write_attribute(group, name, child);
      }
    }
  }

  void add(hid_t group, const std::string& name, Node& node, const std::string& path,
           const Node* attributes) {
    if (node.kind == Kind::kObject) return add(group, name, node.children[0], path, attributes);
    if (node.kind == Kind::kTensor) return add_tensor(group, name, node, path, attributes);
    if (!is_plain(node) || (node.kind == Kind::kDict && ++value_group_count_ <= kMaxValueGroups)) {
      return fill_group(Handle(get_api().H5Gcreate2(group, name.c_str(), H5P_DEFAULT,
                                                    group_creation_list_, H5P_DEFAULT)),
                        node, path);
    }
    if (attributes == nullptr) return;
    write_value(node, [&](hid_t type, hid_t space, const void* memory) {
      const Handle dataset(get_api().H5Dcreate2(group, name.c_str(), type, space, H5P_DEFAULT,
                                                value_creation_list_, H5P_DEFAULT));
      check(get_api().H5Dwrite(dataset, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, memory));
      write_attributes(dataset, attributes);
    });
  }

  void add_tensor(hid_t group, const std::string& name, Node& node, const std::string& path,
                  const Node* attributes) {
    const TensorId id = node.number;
    const TensorInfo& info = source_.tensor(id);
    if (const int64_t tie = metadata_builder_.add(node, path).tied_to; tie >= 0) {
      check(get_api().H5Lcreate_hard(file_, metadata_builder_.metadata().tensors[tie].name.c_str(),
                                     group, name.c_str(), H5P_DEFAULT, H5P_DEFAULT));
      return;
    }
    std::optional<Handle> type = make_type(info.dtype);
    const bool as_integers = !type;
    if (as_integers)
      type = make_type({fmt::format("uint{}", 8 * info.dtype.size), info.dtype.size});
    if (!type || info.shape.size() > H5S_MAX_RANK) {
      throw_error(
          ErrorCode::kInvalid,
          "HDF5 cannot store {}, which is {} with {} dimensions. Choose another format, or {}.",
          quote_string(path), escape_string(info.dtype.name), info.shape.size(),
          get_exclude_hint());
    }
    const Handle dataset(get_api().H5Dcreate2(group, name.c_str(), *type,
                                              make_dataspace(info.shape), H5P_DEFAULT,
                                              tensor_creation_list_, H5P_DEFAULT));
    write_attributes(dataset, attributes);
    if (as_integers) write_attribute(dataset, kDtypeAttribute, Node::string(info.dtype.name));
    if (info.bytes() > 0) {
      locations_.push_back(
          {check(static_cast<int64_t>(get_api().H5Dget_offset(dataset))), id, path});
    }
  }

  const Source& source_;
  TreeMetadataBuilder& metadata_builder_;
  Handle file_;
  Handle group_creation_list_ = make_creation_list(get_api().H5P_CLS_GROUP_CREATE_ID_g);
  Handle value_creation_list_ = make_creation_list(get_api().H5P_CLS_DATASET_CREATE_ID_g);
  Handle tensor_creation_list_ = make_creation_list(get_api().H5P_CLS_DATASET_CREATE_ID_g);
  int64_t value_group_count_ = 0;
  std::vector<TensorLocation> locations_;
};

}  // namespace

void write_file(Source& source, WriteTransaction& output, const FormatOptions& options) {
  const std::unique_ptr<WritableFile> file = output.create_index_file();
  const Path path = output.create_scratch_directory(/*is_local=*/true) / "skeleton";
  // Constructed before libhdf5 is locked, because it reads from `source`.
  TreeMetadataBuilder metadata_builder(source);
  std::vector<TensorLocation> locations;
  try {
    const Hdf5Lock lock;
    locations = SkeletonWriter(source, metadata_builder, path).process_file();
    check_is_readable(path);
  } catch (const Hdf5Error& error) {
    throw_error(ErrorCode::kIo, "cannot write {}: {}.", quote_string(output.path().native()),
                error.what());
  }
  const std::unique_ptr<ReadableFile> skeleton = get_default_storage().open(path);
  if (!skeleton)
    throw_error(ErrorCode::kIo, "{} was removed during the save.", quote_string(path.native()));
  FilePlan plan;
  const auto copy_up_to = [&](int64_t end) {
    plan.add_produced(end - plan.size(),
                      [&, begin = plan.size()](int64_t at, std::span<std::byte> into) {
                        skeleton->read(begin + at, into, Access::kCached);
                      });
  };
  for (TensorLocation& location : locations) {
    copy_up_to(location.offset);
    plan.add_tensor(source, location.tensor, std::move(location.name));
  }
  copy_up_to(skeleton->size());
  plan.write(*file, source, options.on_progress);
}

}  // namespace ckpt::hdf5
