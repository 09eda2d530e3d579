#include "formats/hdf5/structure.h"

#include <algorithm>
#include <array>
#include <map>

#include "base/strings.h"
#include "base/throw_error.h"
#include "formats/hdf5/mapping.h"
#include "formats/hdf5/values.h"
#include "formats/utf8.h"

namespace ckpt::hdf5 {
namespace {

struct Link {
  std::string name;
  H5L_type_t type;
};

std::vector<Link> list_links(hid_t group) {
  std::vector<Link> links;
  const auto append_item = [](hid_t, const char* name, const H5L_info_t* info, void* list) {
    static_cast<std::vector<Link>*>(list)->push_back({name, info->type});
    return 0;
  };
  // Not all groups track creation order.
  if (get_api().H5Literate(group, H5_INDEX_CRT_ORDER, H5_ITER_INC, nullptr, append_item, &links) <
      0) {
    links.clear();
    check(get_api().H5Literate(group, H5_INDEX_NAME, H5_ITER_INC, nullptr, append_item, &links));
  }
  return links;
}

class StructureParser {
 public:
  StructureParser(const std::function<void()>& progress, uint64_t file_size)
      : progress_(progress), allocation_limit_(file_size) {}

  Contents process_file(hid_t file) {
    Node tree = visit(Handle(get_api().H5Oopen(file, "/", access_)), "", 0).value;
    return {std::move(tree), std::move(datasets_)};
  }

 private:
  struct Object {
    Node value;
    Node attributes = Node::dict();  // Of a dataset.
    int64_t cost = -1;               // Bytes charged; negative while being read.
    int height = 0;
  };

  // Several links may refer to one object, so a small file can expand to a huge tree.
  Object visit(hid_t object, const std::string& path, int depth) {
    progress_();
    H5G_stat_t status{};
    check(get_api().H5Gget_objinfo(object, ".", false, &status));
    const auto [iterator, is_new] = objects_.try_emplace({status.objno[0], status.objno[1]});
    Object& cached = iterator->second;
    if (!is_new && cached.cost < 0) {
      throw_error(ErrorCode::kInvalid, "has a group that contains itself, at {}",
                  quote_string(path));
    }
    if (depth + cached.height > kMaxDepth) {
      throw_error(ErrorCode::kInvalid, "nests deeper than the limit of {} levels", kMaxDepth);
    }
    if (!is_new && cached.value.kind != Kind::kAttribute) {
      allocation_limit_.charge(cached.cost, 1);
      return cached;
    }
    const int64_t before = allocation_limit_.used_bytes();
    cached.cost = -1;
    Object found = get_api().H5Iget_type(object) == H5I_GROUP ? read_group(object, path, depth)
                                                              : read_dataset(object, path);
    found.cost = allocation_limit_.used_bytes() - before;
    // A group is cached only from its second visit, because most are visited once.
    cached = is_new && found.value.kind == Kind::kDict ? Object{Node::attribute(""), {}, 0} : found;
    return found;
  }

  Object read_group(hid_t group, const std::string& path, int depth) {
    Object found{Node::dict()};
    Node hdf5_attributes = Node::dict();
    if (Node group_attributes = read_attributes(group, allocation_limit_);
        !group_attributes.children.empty()) {
      hdf5_attributes.add(Node::string(kSelf), std::move(group_attributes));
    }
    for (const Link& link : list_links(group)) {
      const std::string name = path + '/' + link.name;
      if (link.type != H5L_TYPE_HARD && link.type != H5L_TYPE_SOFT) throw_external_data(name);
      allocation_limit_.charge(1, std::ssize(name) + 8 * int64_t{sizeof(Node)});
      const hid_t id = get_api().H5Oopen(group, link.name.c_str(), access_);
      if (id < 0 && link.type == H5L_TYPE_SOFT) continue;  // A dangling link.
      const Handle object(id);
      if (get_api().H5Iget_type(object) == H5I_DATATYPE) continue;
      Object child = visit(object, name, depth + 1);
      found.height = std::max(found.height, child.height + 1);
      const Node key = Node::string(percent_encode(link.name, {}));
      const Kind kind = child.value.kind;
      if (!child.attributes.children.empty() || (kind != Kind::kDict && kind != Kind::kTensor)) {
        hdf5_attributes.add(key, std::move(child.attributes));
      }
      found.value.add(key, std::move(child.value));
    }
    if (!hdf5_attributes.children.empty())
      found.value.add(Node::attribute(kHdf5Attribute), std::move(hdf5_attributes));
    return found;
  }

  Object read_dataset(hid_t dataset, const std::string& path) {
    const Handle creation(get_api().H5Dget_create_plist(dataset));
    const H5D_layout_t layout = get_api().H5Pget_layout(creation);
    // Checked before H5Dget_space, which opens a virtual dataset's source files.
    if (layout == H5D_VIRTUAL || get_api().H5Pget_external_count(creation) != 0)
      throw_external_data(path);
    const Handle type(get_api().H5Dget_type(dataset));
    const Handle space(get_api().H5Dget_space(dataset));
    const int64_t chunk_bytes = layout == H5D_CHUNKED ? check_chunks(creation, type, path) : 0;
    Object found{{}, read_attributes(dataset, allocation_limit_)};
    const std::optional<Element> element = to_element(type);
    const std::optional<Dims> shape = get_shape(space);
    if (!element || !shape) {
      const auto read = [&](hid_t memory_type, void* to) {
        return get_api().H5Dread(dataset, memory_type, H5S_ALL, H5S_ALL, H5P_DEFAULT, to);
      };
      std::optional<Node> value = read_value(type, space, read, allocation_limit_);
      found.value = value ? std::move(*value) : make_unreadable_placeholder();
      return found;
    }
    TensorInfo info{element->dtype, *shape, {Device::host()}};
    extract_dtype_attribute(found.attributes, info.dtype);
    if (!is_valid_shape(info)) throw Hdf5Error(quote_string(path) + " has an impossible shape");
    const auto stored = static_cast<int64_t>(get_api().H5Dget_storage_size(dataset));
    if (layout != H5D_CHUNKED && stored != 0 &&
        stored / static_cast<int64_t>(get_api().H5Tget_size(type)) < count_elements(*shape)) {
      throw Hdf5Error(quote_string(path) + " has fewer bytes than its shape needs");
    }
    const bool is_contiguous = layout == H5D_CONTIGUOUS && !element->is_padded && stored != 0;
    const int64_t offset =
        is_contiguous ? check(static_cast<int64_t>(get_api().H5Dget_offset(dataset))) : -1;
    found.value = Node::tensor(std::ssize(datasets_));
    datasets_.push_back({path, std::move(info), *element, chunk_bytes, offset});
    return found;
  }

  static void extract_dtype_attribute(Node& attributes, DType& dtype) {
    const Node* name = attributes.find(kDtypeAttribute);
    if (name == nullptr || name->kind != Kind::kString || name->text.size() > 64) return;
    dtype.name = name->text;
    erase_entry(attributes, Node::string(kDtypeAttribute));
  }

  // Validates the filters and the chunk size, and returns the chunk size in bytes.
  static int64_t check_chunks(hid_t creation, hid_t type, const std::string& path) {
    for (int i = 0; i < get_api().H5Pget_nfilters(creation); ++i) {
      std::array<char, 40> name{};
      const H5Z_filter_t filter = check(get_api().H5Pget_filter2(
          creation, i, nullptr, nullptr, nullptr, name.size() - 1, name.data(), nullptr));
      if (is_builtin_filter(filter)) continue;
      throw_error(
          ErrorCode::kInvalid,
          "stores {} through the filter {} ({}), and libckpt loads no plugin that a file names. "
          "Copy it with `h5repack -f NONE`",
          quote_string(path), filter, quote_string(name.data()));
    }
    std::array<hsize_t, H5S_MAX_RANK> extents{};
    const int count = check(get_api().H5Pget_chunk(creation, H5S_MAX_RANK, extents.data()));
    auto bytes = static_cast<double>(get_api().H5Tget_size(type));
    for (int d = 0; d < std::min(count, H5S_MAX_RANK); ++d) {
      bytes *= static_cast<double>(extents[d]);
    }
    if (bytes <= kMaxChunkBytes) return static_cast<int64_t>(bytes);
    throw_error(ErrorCode::kInvalid,
                "stores {} in chunks above the limit of {} MiB. Copy it with `h5repack -l CONTI`",
                quote_string(path), kMaxChunkBytes >> 20);
  }

  [[noreturn]] static void throw_external_data(const std::string& path) {
    throw_error(
        ErrorCode::kInvalid,
        "stores {} in an external file, and libckpt opens no file that an HDF5 file names. Copy "
        "the data into one file",
        quote_string(path));
  }

  const std::function<void()>& progress_;
  std::vector<Dataset> datasets_;
  Handle access_ = make_object_access_list();
  AllocationLimit allocation_limit_;
  std::map<std::pair<uint64_t, uint64_t>, Object> objects_;
};

}  // namespace

Contents parse_structure(const Path& path, const std::function<void()>& progress) {
  const Handle file = open_read_only(path);
  hsize_t file_size = 0;
  check(get_api().H5Fget_filesize(file, &file_size));
  try {
    return StructureParser(progress, file_size).process_file(file);
  } catch (const UnknownMessageVersion& error) {
    // From superblock version 2 on, object headers have checksums, so the message is intact.
    H5F_info2_t info{};
    if (get_api().H5Fget_info2(file, &info) < 0 || info.super.version < 2) throw;
    throw_error(
        ErrorCode::kInvalid,
        "uses a newer HDF5 file format than the installed libhdf5 {} reads ({}). HDF5 2.0 writes "
        "that for compressed datasets with libver=\"latest\". Write the file with "
        "libver=(\"earliest\", \"v110\"), copy it with `h5repack --low=0 --high=2` of the newer "
        "HDF5, or build libckpt against that HDF5",
        get_library_version(), error.what());
  }
}

}  // namespace ckpt::hdf5
