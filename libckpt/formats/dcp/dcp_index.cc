#include "formats/dcp/dcp_index.h"

#include <algorithm>
#include <map>
#include <unordered_map>

#include "base/strings.h"
#include "formats/pickle/input.h"
#include "formats/pickle/writer.h"
#include "formats/torch/decoder.h"
#include "storage/file_bytes.h"

namespace ckpt::torch_format {
namespace {

using LocationMap = std::map<std::pair<std::string_view, Dims>, const Value*>;

constexpr std::string_view kZstd = "stream.zstd/1";

const Value& get_field(const Value& object, std::string_view name,
                       std::optional<ValueKind> kind = {}) {
  constexpr size_t kMaxFields = 64;
  const bool is_small = object.call && !object.call->states.empty() &&
                        object.call->states.back()->items.size() <= 2 * kMaxFields;
  const Value* value = is_small ? object.find(name) : nullptr;
  if (value == nullptr || (kind && value->kind != kind) || value->text.size() > kMaxDcpNameBytes) {
    throw_malformed_file(fmt::format("invalid field {:?}", name));
  }
  return *value;
}

Dims get_dims_field(const Value& object, std::string_view name) {
  std::optional<Dims> dims = as_dims(get_field(object, name));
  require(dims.has_value(), "invalid shape");
  return std::move(*dims);
}

const Values& get_entries(const Value& dict) { return dict.call ? dict.call->entries : dict.items; }

// Calls `visit(key, value)` for each entry of a dict or dict subclass.
void for_each_entry(const Value& dict, const auto& visit) {
  const Values& entries = get_entries(dict);
  for (size_t i = 0; i + 1 < entries.size(); i += 2) visit(*entries[i], *entries[i + 1]);
}

DcpStorageInfo parse_storage_info(const Value& info) {
  DcpStorageInfo location{get_field(info, "relative_path", ValueKind::kString).text,
                          get_field(info, "offset", ValueKind::kInt).number,
                          get_field(info, "length", ValueKind::kInt).number};
  if (!is_safe_relative_path(location.file)) {
    throw_parse_error(ErrorCode::kDamaged, "names the file {}, which is outside its directory",
                      quote_string(location.file));
  }
  const Value* transforms = info.find("transform_descriptors");
  for (size_t i = 0; transforms != nullptr && i < transforms->items.size(); ++i) {
    const std::string& transform = transforms->items[i]->text;
    if (i > 0 || transform != kZstd) {
      throw_parse_error(ErrorCode::kInvalid, "needs the DCP extension {}",
                        quote_string(transform.substr(0, 100)));
    }
    location.is_zstd = true;
  }
  return location;
}

DType parse_dtype(const Value& properties) {
  const Value* dtype = nullptr;
  if (properties.call && !properties.call->states.empty()) {
    const Value& state = *properties.call->states.back();
    dtype = state.kind == ValueKind::kTuple && !state.items.empty()
                ? state.items[0]
                : &get_field(properties, "dtype");
  }
  require(dtype != nullptr, "invalid tensor properties");
  if (const std::optional<DType> parsed = as_dtype(*dtype)) return *parsed;
  throw_parse_error(ErrorCode::kVersion, "has the unknown dtype {}",
                    quote_string(dtype->text.substr(0, 100)));
}

std::vector<Node> parse_item_path(const Value& levels, AllocationLimit& allocation_limit) {
  if (levels.items.size() > kMaxDepth) throw_depth_limit();
  std::vector<Node> path;
  for (const Value* level : levels.items) {
    allocation_limit.charge(sizeof(Node) + level->text.size());
    require(
        level->kind == ValueKind::kString || (level->kind == ValueKind::kInt && level->number >= 0),
        "invalid item name");
    path.push_back(level->kind == ValueKind::kInt ? Node::integer(level->number)
                                                  : Node::string(level->text));
  }
  return path;
}

}  // namespace

std::vector<DcpItem> read_dcp_index(std::string pickle, AllocationLimit& allocation_limit) {
  Graph graph;
  const Value& root = *read_pickle(std::move(pickle), graph, allocation_limit);
  LocationMap locations;
  for_each_entry(get_field(root, "storage_data"), [&](const Value& index, const Value& info) {
    const std::string& name = get_field(index, "fqn", ValueKind::kString).text;
    const Value* offset = index.find("offset");
    allocation_limit.charge(name.size());
    locations[{name, offset != nullptr ? as_dims(*offset).value_or(Dims()) : Dims()}] = &info;
  });
  std::unordered_map<std::string_view, const Value*> paths;
  if (const Value* planner_data = root.find("planner_data")) {
    for_each_entry(*planner_data, [&](const Value& name, const Value& path) {
      allocation_limit.charge(name.text.size());
      if (path.is_sequence()) paths[name.text] = &path;
    });
  }

  std::vector<DcpItem> items;
  for_each_entry(
      get_field(root, "state_dict_metadata"), [&](const Value& name, const Value& metadata) {
        require(name.kind == ValueKind::kString && name.text.size() <= kMaxDcpNameBytes,
                "invalid item name");
        DcpItem& item = items.emplace_back(DcpItem{name.text, {}});
        if (paths.contains(item.name))
          item.path = parse_item_path(*paths[item.name], allocation_limit);
        if (item.path.empty()) item.path = {Node::string(item.name)};
        const auto add_location = [&](const Dims& offset) {
          const auto iterator = locations.find({item.name, offset});
          if (iterator == locations.end()) {
            throw_parse_error(ErrorCode::kDamaged, "has no storage location for {}",
                              quote_string(item.name));
          }
          item.locations.push_back(parse_storage_info(*iterator->second));
          allocation_limit.charge(sizeof(DcpItem) + item.name.size() +
                                  item.locations.back().file.size() + 16 * offset.size());
        };
        if (metadata.callee().ends_with("BytesStorageMetadata")) return add_location({});
        TensorInfo& info = item.tensor.emplace();
        info.dtype = parse_dtype(get_field(metadata, "properties"));
        info.shape = get_dims_field(metadata, "size");
        for (const Value* chunk : get_field(metadata, "chunks").items) {
          allocation_limit.charge(sizeof(Box));
          Box box{get_dims_field(*chunk, "offsets"), get_dims_field(*chunk, "sizes")};
          if (std::ranges::contains(box.shape, 0)) continue;
          add_location(box.offset);
          item.boxes.push_back(std::move(box));
        }
      });
  return items;
}

std::string relocate_dcp_items(std::string pickle,
                               const std::function<void(DcpStorageInfo&)>& move) {
  Graph graph;
  AllocationLimit allocation_limit;
  const Value& root = *read_pickle(pickle, graph, allocation_limit);
  std::unordered_map<const Value*, const Value*> moved;
  for_each_entry(get_field(root, "storage_data"), [&](const Value& /*index*/, const Value& info) {
    const DcpStorageInfo old = parse_storage_info(info);
    DcpStorageInfo location = old;
    move(location);
    if (location == old) return;
    Value* state = graph.add(ValueKind::kDict,
                             {graph.add_string("relative_path"), graph.add_string(location.file),
                              graph.add_string("offset"), graph.add_integer(location.offset),
                              graph.add_string("length"), graph.add_integer(location.size)});
    if (location.is_zstd) {
      state->items.push_back(graph.add_string("transform_descriptors"));
      state->items.push_back(graph.add(ValueKind::kList, {graph.add_string(kZstd)}));
    }
    moved[&info] = graph.add_instance(info.call->callee, state);
  });
  if (moved.empty()) return pickle;
  return pickle::write(
      root, pickle::Dialect::kProtocol4, pickle::kMaxBytes,
      [&](const Value& value) { return moved.contains(&value) ? moved[&value] : nullptr; });
}

}  // namespace ckpt::torch_format
