// DCP's index describes every tensor as dense, but each item is the torch.save output for the
// original object. A subclass with its own storage is read as a dense tensor. A wrapper subclass or
// a quantized tensor becomes an opaque object, as in a torch.save file.
#include <algorithm>
#include <map>

#include "formats/dcp/dcp_source.h"

namespace ckpt::torch_format {
namespace {

// Positions in the arguments of _rebuild_from_type_v2, and of _rebuild_wrapper_subclass.
constexpr size_t kRebuildArgumentsIndex = 2;
constexpr size_t kAttributesIndex = 3;
constexpr size_t kWrapperShapeIndex = 2;
constexpr size_t kWrapperStridesIndex = 3;

// Gives a pickled wrapper subclass the contiguous shape `shape`. Returns the dict of its
// attributes, or null if `root` is no wrapper.
const Value* reshape_wrapper(Graph& graph, const Value& root, const Dims& shape) {
  if (!as_subclass(root)) return nullptr;
  const Values& arguments = get_arguments(root);
  Values& wrapper_arguments = arguments[kRebuildArgumentsIndex]->items;
  if (arguments[0]->text != "torch._utils._rebuild_wrapper_subclass" ||
      wrapper_arguments.size() <= kWrapperStridesIndex ||
      arguments[kAttributesIndex]->kind != ValueKind::kDict) {
    return nullptr;
  }
  wrapper_arguments[kWrapperShapeIndex] = graph.add_integers(shape);
  wrapper_arguments[kWrapperStridesIndex] =
      graph.add_integers(View::make_dense(nullptr, Box::from_shape(shape), 1).strides);
  return arguments[kAttributesIndex];
}

}  // namespace

bool DcpSource::is_special_tensor(const DcpItem& item) {
  if (item.locations.empty() || item.locations[0].is_zstd) return false;
  // The pickle is the first record, so one short read identifies nearly all dense tensors.
  constexpr int64_t kHeadBytes = 256;
  const Blob range = get_item_range(item.locations[0], item.name);
  const std::string head = read_bytes(*blobs().file(range.file), range.offset, kHeadBytes);
  if (!head.starts_with(kZipMagic) && head.find("{\"") == sizeof(uint64_t)) {
    throw pickle::ParseError(
        ErrorCode::kInvalid,
        "indexes safetensors files, as FileSystemWriter writes them with "
        "serialization_format=SAFETENSORS, which FileSystemReader cannot read either",
        "Give one of its .distcp files, or save with HuggingFaceStorageWriter.");
  }
  const size_t function = head.find("_rebuild_");
  if (function != std::string::npos && head.substr(function).starts_with("_rebuild_tensor")) {
    return false;
  }
  try {
    Graph graph;
    AllocationLimit allocation_limit;
    std::string pickle = open_item(item.locations[0], item.name, 0).read("data.pkl");
    allocation_limit_.charge(pickle.size());
    const Value& root = *read_pickle(std::move(pickle), graph, allocation_limit);
    const std::optional<PickledSubclass> subclass = as_subclass(root);
    return root.call && !(subclass ? subclass->elements : as_tensor(root));
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kDamaged) throw;
    return false;  // Reading this tensor reports the error; other tensors stay readable.
  }
}

std::optional<Node> DcpSource::decode_special_tensor(const DcpItem& item) {
  if (!is_special_tensor(item)) return std::nullopt;
  if (item.locations.size() > 1) return merge_wrapper_shards(item);
  if (item.boxes[0] != Box::from_shape(item.tensor->shape)) return std::nullopt;
  return decode_item(item.locations[0], item.name);
}

// Merges the shards into one object if each inner tensor has its shard's shape and all other
// attributes are equal.
std::optional<Node> DcpSource::merge_wrapper_shards(const DcpItem& item) {
  if (!is_valid_shape(*item.tensor)) return std::nullopt;
  struct InnerTensor {
    DType dtype;
    std::vector<FileChunk> chunks{};
  };
  std::map<int64_t, InnerTensor> inner_tensors;  // By position among the attributes.
  std::optional<Node> merged;                    // Its tensor nodes hold those positions.
  for (size_t index = 0; index < item.locations.size(); ++index) {
    const Box& box = item.boxes[index];
    ZipReader zip = open_item(item.locations[index], item.name, 0);
    allocation_limit_.charge(zip.entries().size() * sizeof(Blob));
    Graph graph;
    const Value& root = *read_pickle(zip.read("data.pkl"), graph, allocation_limit_);
    const Value* attributes = reshape_wrapper(graph, root, item.tensor->shape);
    if (attributes == nullptr) return std::nullopt;
    Decoder decoder(*this, allocation_limit_, zip.storages("data/"));
    std::map<TensorId, int64_t> positions;
    for (int64_t position = 1; position < std::ssize(attributes->items); position += 2) {
      const Value& value = *attributes->items[position];
      if (as_dims(value) == box.shape) return std::nullopt;  // It would be stale in the result.
      const std::optional<PickledTensor> tensor = as_tensor(value);
      if (!tensor ||
          !positions.emplace(decoder.add_tensor(*tensor, item.name).number, position).second) {
        continue;
      }
      InnerTensor& inner = inner_tensors.try_emplace(position, tensor->dtype).first->second;
      if (tensor->shape != box.shape || tensor->dtype != inner.dtype) return std::nullopt;
      inner.chunks.push_back(
          tensor->chunk(zip.blob("data/" + tensor->storage.key), zip.is_big_endian()));
      inner.chunks.back().box = box;
    }
    Node object = decoder.decode(root, item.name);
    bool has_other_tensors = false;
    for_each_node(Kind::kTensor, object, [&](Node& leaf) {
      has_other_tensors |= !positions.contains(leaf.number);
      if (!has_other_tensors) leaf.number = positions[leaf.number];
    });
    if (has_other_tensors || (merged && object != *merged)) return std::nullopt;
    merged = std::move(object);
  }
  std::map<int64_t, TensorId> ids;
  for (auto& [position, inner] : inner_tensors) {
    ids[position] =
        add_tensor({inner.dtype, item.tensor->shape, {}}, std::move(inner.chunks), item.name);
  }
  for_each_node(Kind::kTensor, *merged, [&](Node& leaf) { leaf.number = ids.at(leaf.number); });
  return merged;
}

}  // namespace ckpt::torch_format
