// Decoder's functions for tensors, arrays, other records, and opaque objects.
#include <algorithm>

#include "formats/pickle/writer.h"
#include "formats/torch/decoder.h"
#include "formats/torch/member_names.h"

namespace ckpt::torch_format {
namespace {

bool have_kinds(const Values& values, std::initializer_list<ValueKind> kinds) {
  return std::ranges::all_of(
      values, [&](const Value* value) { return std::ranges::contains(kinds, value->kind); });
}

std::optional<Node> as_path(std::string_view type, const Values& parts,
                            AllocationLimit& allocation_limit) {
  if (!type.starts_with("pathlib.") || !have_kinds(parts, {ValueKind::kString}))
    return std::nullopt;
  const std::string_view name = type.substr(type.rfind('.') + 1);
  const bool windows = name == "WindowsPath" || name == "PureWindowsPath";
  if (!windows && name != "PosixPath" && name != "PurePosixPath") return std::nullopt;
  const char separator = windows ? '\\' : '/';
  std::string text;
  for (const Value* part : parts) {
    allocation_limit.charge(part->text.size());
    const bool is_drive = windows && text.size() == 2 && text[1] == ':';
    if (!text.empty() && text.back() != separator && !is_drive) text += separator;
    text += part->text;
  }
  return make_record_node(windows               ? "windows_path"
                          : name == "PosixPath" ? "path"
                                                : "posix_path",
                          {Node::string(text.empty() ? "." : text)});
}

std::optional<Node> as_device(const Values& arguments) {
  if (arguments.empty() || arguments[0]->kind != ValueKind::kString ||
      arguments[0]->text.size() > 64) {
    return std::nullopt;
  }
  std::string text = arguments[0]->text;
  if (arguments.size() > 1 && arguments[1]->kind == ValueKind::kInt) {
    text += fmt::format(":{}", arguments[1]->number);
  }
  return make_record_node("torch.device", {Node::string(text)});
}

std::string get_class_name(const Value& value) {
  const Values& arguments = get_arguments(value);
  const std::string_view callee = value.callee();
  if (value.kind == ValueKind::kPersistent) {
    return as_storage(value).is_typed ? "torch.storage.TypedStorage"
                                      : "torch.storage.UntypedStorage";
  }
  if (value.kind == ValueKind::kGlobal) return value.text;
  if (value.kind == ValueKind::kList) return "builtins.list";
  if (value.kind == ValueKind::kTuple) return "builtins.tuple";
  if (value.kind == ValueKind::kDict) return "builtins.dict";
  // These functions construct an instance of the class that is passed as an argument.
  const bool class_is_second_argument = callee.contains("._rebuild_from_type");
  const size_t index = class_is_second_argument ? 1 : 0;
  if ((class_is_second_argument || callee.starts_with("copyreg.") ||
       callee.ends_with("._reconstruct") || callee == "builtins.getattr") &&
      index < arguments.size() && arguments[index]->kind == ValueKind::kGlobal) {
    return arguments[index]->text;
  }
  if (callee.starts_with("torch._utils._rebuild_")) return "torch.Tensor";
  return callee.empty() ? "builtins.object" : std::string(callee);
}

}  // namespace

Decoder::OptionalNode Decoder::decode_extractable(const Value& value) {
  if (const std::optional<DType> dtype = as_dtype(value)) {
    return make_record_node("torch.dtype", {Node::string(dtype->name)});
  }
  if (value.kind == ValueKind::kByteArray || value.callee() == "builtins.bytearray") {
    std::optional<std::string> bytes = as_bytes(value, allocation_limit_);
    if (bytes) return make_record_node("bytearray", {{Kind::kBytes, 0, std::move(*bytes)}});
  }
  if (!value.call) return std::nullopt;
  if (const std::optional<PickledTensor> found = as_tensor(value)) return add_storage_view(*found);
  if (value.callee() == "torch._utils._rebuild_device_tensor_from_numpy" ||
      value.callee() == "torch._utils._rebuild_xla_tensor") {
    return decode_array_tensor(value);
  }
  if (!value.callee().starts_with("numpy.")) return decode_small_record(value);
  if (OptionalNode dtype = as_numpy_dtype(value, allocation_limit_)) {
    return make_record_node("numpy.dtype", {std::move(*dtype)});
  }
  return decode_array(value);
}

Decoder::OptionalNode Decoder::decode_small_record(const Value& value) {
  const std::string_view type = value.callee();
  const Values& arguments = get_arguments(value);
  allocation_limit_.charge(arguments.size());
  if (!value.call->states.empty()) return std::nullopt;
  if (type == "torch.device") return as_device(arguments);
  if (const std::optional<Dims> shape = type == "torch.Size" ? as_dims(value) : std::nullopt) {
    return make_record_node("torch.Size", make_shape_node(*shape).children);
  }
  const size_t count = type == "builtins.complex"                             ? 2
                       : type == "builtins.range" || type == "builtins.slice" ? 3
                                                                              : SIZE_MAX;
  if (arguments.size() == count && have_kinds(arguments, {ValueKind::kNone, ValueKind::kInt,
                                                          ValueKind::kBigInt, ValueKind::kFloat})) {
    return decode_list(type.substr(type.find('.') + 1), Kind::kRecord, arguments);
  }
  return as_path(type, arguments, allocation_limit_);
}

Decoder::OptionalNode Decoder::decode_array(const Value& value) {
  if (const auto iterator = in_memory_.find(&value); iterator != in_memory_.end())
    return iterator->second;
  std::optional<PickledArray> array = as_array(value, allocation_limit_);
  if (!array) return std::nullopt;
  const int64_t count = count_elements(array->shape);
  if (array->dtype.text == "|O" || array->dtype.text == "T") {
    if (array->is_scalar || array->data->kind != ValueKind::kList ||
        !ancestors_.insert(&value).second) {
      return std::nullopt;
    }
    require(std::ssize(array->data->items) == count, "invalid array size");
    Node items = decode_value(*array->data);
    ancestors_.erase(&value);
    return make_record_node(array->dtype.text == "T" ? "numpy.strings" : "numpy.objects",
                            {make_shape_node(array->shape), std::move(items)});
  }
  std::optional<std::string> bytes = as_bytes(*array->data, allocation_limit_);
  if (!bytes) return std::nullopt;
  const std::optional<DType> dtype = to_torch_dtype(array->dtype);
  require(dtype ? std::ssize(*bytes) == count * dtype->size
                : bytes->empty() || (count > 0 && std::ssize(*bytes) % count == 0),
          "invalid array size");
  if (dtype && !array->is_scalar) {
    return add_in_memory_tensor(value, *dtype, array->shape, std::move(*bytes),
                                array->strides(dtype->size), "numpy");
  }
  return make_record_node(array->is_scalar ? "numpy.scalar" : "numpy.array",
                          {array->dtype,
                           make_shape_node(array->shape),
                           {Kind::kBytes, 0, to_row_major(*array, std::move(*bytes))}});
}

// Old PyTorch versions saved tensors of storage-less devices, such as TPUs, as NumPy arrays, with
// bfloat16 widened to float32.
Decoder::OptionalNode Decoder::decode_array_tensor(const Value& value) {
  if (const auto iterator = in_memory_.find(&value); iterator != in_memory_.end())
    return iterator->second;
  const Values& arguments = get_arguments(value);
  if (arguments.size() != 4) return std::nullopt;
  const std::optional<PickledArray> array = as_array(*arguments[0], allocation_limit_);
  const std::optional<DType> stored = array ? to_torch_dtype(array->dtype) : std::nullopt;
  const std::optional<DType> dtype = as_dtype(*arguments[1]);
  if (!stored || !dtype) return std::nullopt;
  const bool is_widened = stored->name == "float32" && dtype->name == "bfloat16";
  std::optional<std::string> bytes = as_bytes(*array->data, allocation_limit_);
  if (!bytes || (stored != dtype && !is_widened)) return std::nullopt;
  if (is_widened) bytes->erase(0, 2);  // Each element offset now addresses the upper 16 bits.
  Node node = add_in_memory_tensor(value, *dtype, array->shape, std::move(*bytes),
                                   array->strides(stored->size),
                                   arguments[3]->number ? "requires_grad" : "");
  source_.edit_tensor(node.number).role = Role::kPlain;
  return node;
}

Node Decoder::add_storage_view(const PickledTensor& tensor) {
  const FileChunk chunk = tensor.chunk(storages_.find(tensor.storage.key), storages_.big_endian);
  allocation_limit_.charge(sizeof(FileChunk) + 64 * tensor.shape.size());
  const auto [iterator, is_new] = views_.try_emplace(
      {chunk.blob, chunk.offset, tensor.shape, chunk.strides, tensor.dtype.name, chunk.sign_flips});
  if (is_new) {
    const Role role = tensor.presented_as.ends_with("parameter") ? Role::kParameter : Role::kPlain;
    iterator->second = source_.add_tensor(
        {tensor.dtype, tensor.shape, {tensor.storage.device}, role}, {chunk}, get_current_name());
    source_.storages[iterator->second] = chunk.blob;
  }
  return {Kind::kTensor, iterator->second, std::string(tensor.presented_as)};
}

Node Decoder::add_in_memory_tensor(const Value& value, const DType& dtype, const Dims& shape,
                                   std::string bytes, Dims strides, std::string_view presented_as) {
  Blob blob{0, 0, std::ssize(bytes), get_current_name()};
  blob.memory = make_memory_file(std::make_shared<const std::string>(std::move(bytes)));
  FileChunk chunk{Box::from_shape(shape), source_.blobs().add(blob), 0, std::move(strides)};
  const TensorId id =
      source_.add_tensor({dtype, shape, {}, Role::kHostOnly}, {std::move(chunk)}, blob.name);
  return in_memory_[&value] = {Kind::kTensor, id, std::string(presented_as)};
}

Node Decoder::decode_opaque(const Value& value) {
  MemberNames names(value, allocation_limit_);
  Node extracted = Node::dict();
  Graph references;
  const auto extract = [&](const Value& part) -> const Value* {
    if (!names.contains(part)) return nullptr;  // A persistent id that this function created.
    const char* kind = "value";
    OptionalNode node = decode_extractable(part);
    if (part.kind == ValueKind::kPersistent) {
      const PickledStorage storage = as_storage(part);
      kind = storage.is_typed ? "typed_storage" : "storage";
      node = add_storage_view(PickledTensor::from_storage_bytes(storage));
      if (storage.is_typed) {
        node = make_tuple_node(
            {*node, make_record_node("torch.dtype", {Node::string(storage.dtype.name)})});
      }
    }
    if (!node) return nullptr;
    const std::vector<std::string> keys = names.assign_names(part);
    for (const std::string& key : keys) {
      if (node->kind == Kind::kTensor || &key == keys.data())
        extracted.add(Node::string(key), *node);
    }
    Value* id = references.add_tuple({references.add_string(kind), references.add_string(keys[0])});
    return references.add(ValueKind::kPersistent, {id});
  };
  // Objects can nest through object arrays, which would otherwise multiply kMaxDepth by
  // pickle::kMaxNesting.
  constexpr int kLevelsPerObject = kMaxDepth / 8;
  depth_ += kLevelsPerObject;
  std::string bytes = pickle::write(value, pickle::Dialect::kProtocol4,
                                    allocation_limit_.remaining_bytes(), extract);
  depth_ -= kLevelsPerObject;
  allocation_limit_.charge(bytes.size());
  return make_record_node(tag::kPickle, {Node::string(get_class_name(value)),
                                         {Kind::kBytes, 0, std::move(bytes)},
                                         std::move(extracted)});
}

}  // namespace ckpt::torch_format
