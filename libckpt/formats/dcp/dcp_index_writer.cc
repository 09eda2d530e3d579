#include <unordered_map>

#include "formats/dcp/dcp_index.h"
#include "formats/pickle/input.h"
#include "formats/pickle/writer.h"

namespace ckpt::torch_format {
namespace {

class IndexWriter {
 public:
  std::string serialize(const std::vector<DcpItem>& items, const std::string& salt) {
    Value* entries = graph_.add(ValueKind::kDict);
    Value* paths = graph_.add(ValueKind::kDict);
    Value* locations = graph_.add(ValueKind::kDict);
    for (const DcpItem& item : items) {
      Value* name = graph_.add_string(item.name);
      Value* path = graph_.add_tuple({});
      for (const Node& level : item.path) {
        path->items.push_back(level.kind == Kind::kInt ? graph_.add_integer(level.number)
                                                       : graph_.add_string(level.text));
      }
      entries->items.insert(entries->items.end(), {name, encode_item_metadata(item)});
      paths->items.insert(paths->items.end(), {name, path});
      for (size_t i = 0; i < item.locations.size(); ++i) {
        const DcpStorageInfo& location = item.locations[i];
        Value* offset = item.tensor ? make_size(item.boxes[i].offset) : graph_.add_none();
        locations->items.push_back(make_object(
            "MetadataIndex", {{"fqn", name}, {"index", graph_.add_none()}, {"offset", offset}}));
        locations->items.push_back(
            make_object("_StorageInfo", {{"relative_path", graph_.add_string(location.file)},
                                         {"offset", graph_.add_integer(location.offset)},
                                         {"length", graph_.add_integer(location.size)}}));
      }
    }
    Value* meta = make_object("StorageMeta", {{"checkpoint_id", graph_.add_none()},
                                              {"save_id", graph_.add_string(salt)},
                                              {"load_id", graph_.add_none()},
                                              {"modules", graph_.add(ValueKind::kList)}});
    return pickle::write(*make_object("Metadata", {{"state_dict_metadata", entries},
                                                   {"planner_data", paths},
                                                   {"storage_data", locations},
                                                   {"storage_meta", meta},
                                                   {"version", graph_.add_string("1.0.0")}}),
                         pickle::Dialect::kProtocol4, pickle::kMaxBytes);
  }

 private:
  Value* get_global(const std::string& module, const std::string& name) {
    Value*& cached = shared_[module + '.' + name];
    return cached != nullptr ? cached : cached = graph_.add_global(module, name);
  }

  Value* get_dcp_class(const std::string& name) {
    return get_global(name == "_StorageInfo" ? "torch.distributed.checkpoint.filesystem"
                                             : "torch.distributed.checkpoint.metadata",
                      name);
  }

  Value* make_object(const std::string& type,
                     std::initializer_list<std::pair<const char*, Value*>> fields) {
    Value* state = graph_.add(ValueKind::kDict);
    for (const auto& [name, value] : fields) {
      Value*& key = shared_[name];
      if (key == nullptr) key = graph_.add_string(name);
      state->items.insert(state->items.end(), {key, value});
    }
    return graph_.add_instance(get_dcp_class(type), fields.size() > 0 ? state : nullptr);
  }

  Value* make_size(const Dims& dims) {
    return graph_.add_call(get_global("torch", "Size"), {graph_.add_integers(dims)});
  }

  Value* encode_item_metadata(const DcpItem& item) {
    if (!item.tensor) return make_object("BytesStorageMetadata", {});
    const Dims& shape = item.tensor->shape;
    Value* properties = graph_.add_tuple(
        {get_global("torch", item.tensor->dtype.name),
         graph_.add_call(get_global("torch.serialization", "_get_layout"),
                         {graph_.add_string("torch.strided")}),
         graph_.add_boolean(false),
         graph_.add_call(get_dcp_class("_MEM_FORMAT_ENCODING"), {graph_.add_integer(0)}),
         graph_.add_boolean(false)});
    Value* chunks = graph_.add(ValueKind::kList);
    for (const Box& box : item.boxes) {
      chunks->items.push_back(
          make_object("ChunkStorageMetadata",
                      {{"offsets", make_size(box.offset)}, {"sizes", make_size(box.shape)}}));
    }
    return make_object(
        "TensorStorageMetadata",
        {{"properties", graph_.add_instance(get_dcp_class("TensorProperties"), properties)},
         {"size", make_size(shape)},
         {"chunks", chunks}});
  }

  Graph graph_;
  std::unordered_map<std::string, Value*> shared_;
};

}  // namespace

std::string write_dcp_index(const std::vector<DcpItem>& items, const std::string& salt) {
  return IndexWriter().serialize(items, salt);
}

}  // namespace ckpt::torch_format
