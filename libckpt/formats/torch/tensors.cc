#include "formats/torch/tensors.h"

#include <algorithm>
#include <span>

#include "base/strings.h"

namespace ckpt::torch_format {
namespace {

using ValueSpan = std::span<Value* const>;

int64_t to_byte_count(int64_t elements, const DType& dtype) {
  require(elements >= 0 && elements <= INT64_MAX / 64, "invalid size, stride or offset");
  return elements * dtype.size;
}

int64_t to_byte_count(const Value& elements, const DType& dtype) {
  return to_byte_count(elements.kind == ValueKind::kInt ? elements.number : -1, dtype);
}

bool is_true(const Value* value) {
  return value != nullptr && (value->kind == ValueKind::kBool || value->kind == ValueKind::kInt) &&
         value->number != 0;
}

// Parses `parts` as (storage, offset, shape, strides).
std::optional<PickledTensor> parse_storage_view(ValueSpan parts) {
  if (parts.size() < 4 || parts[0]->kind != ValueKind::kPersistent) return std::nullopt;
  const PickledStorage storage = as_storage(*parts[0]);
  std::optional<Dims> shape = as_dims(*parts[2]);
  std::optional<Dims> strides = as_dims(*parts[3]);
  require(shape && strides && shape->size() == strides->size() && parts[1]->kind == ValueKind::kInt,
          "invalid tensor shape");
  return PickledTensor{storage, storage.dtype, *shape, *strides, parts[1]->number};
}

// Applies the lazy conjugate and negation flags. Returns false if flipping sign bits cannot express
// them.
bool apply_metadata(const Value& metadata, PickledTensor& tensor) {
  if (metadata.items.size() > 16) return false;
  const bool is_complex = tensor.dtype.name.contains("complex");
  const int last = 1 << (tensor.dtype.size - 1);
  const int real = is_complex ? 1 << (tensor.dtype.size / 2 - 1) : 0;
  if (is_true(metadata.find("conj")) && is_complex) tensor.sign_flips ^= last;
  if (!is_true(metadata.find("neg"))) return true;
  tensor.sign_flips ^= last | real;
  return is_complex || tensor.dtype.name.contains("float");
}

std::optional<PickledTensor> parse_rebuild_call(std::string_view function, ValueSpan arguments) {
  if (!function.starts_with("torch._utils._rebuild_tensor")) return std::nullopt;
  const std::string_view version = function.substr(function.rfind("tensor") + 6);
  const size_t required_count = version.empty()    ? 4
                                : version == "_v2" ? 6
                                : version == "_v3" ? 7
                                                   : SIZE_MAX;
  std::optional<PickledTensor> tensor =
      arguments.size() >= required_count ? parse_storage_view(arguments) : std::nullopt;
  if (!tensor || version.empty()) return tensor;
  if (is_true(arguments[4])) tensor->presented_as = "requires_grad";
  if (version == "_v3") {
    const std::optional<DType> dtype = as_dtype(*arguments[6]);
    if (!dtype) return std::nullopt;
    tensor->dtype = *dtype;
  }
  const bool is_supported =
      arguments.size() == required_count || apply_metadata(*arguments[required_count], *tensor);
  return is_supported ? tensor : std::nullopt;
}

std::optional<PickledTensor> parse_tensor(const Value& value, int depth);

std::optional<PickledTensor> parse_wrapped_tensor(const Value& data, bool parameter, bool grad,
                                                  int depth) {
  std::optional<PickledTensor> tensor = parse_tensor(data, depth + 1);
  if (!tensor) return tensor;
  tensor->presented_as = grad ? "requires_grad" : "";
  if (parameter) tensor->presented_as = grad ? "parameter" : "frozen_parameter";
  return tensor;
}

std::optional<PickledTensor> parse_tensor(const Value& value, int depth) {
  const std::string_view callee = value.callee();
  if (!callee.starts_with("torch.") || depth > 2) return std::nullopt;
  const Values& arguments = get_arguments(value);
  const ValueSpan state =
      value.call->states.empty() ? ValueSpan() : value.call->states.back()->items;
  if (arguments.size() >= 3 && (callee == "torch._utils._rebuild_parameter" ||
                                callee == "torch._utils._rebuild_parameter_with_state")) {
    return parse_wrapped_tensor(*arguments[0], /*parameter=*/true, is_true(arguments[1]), depth);
  }
  // A tensor that has Python attributes, which are dropped.
  if (callee.contains("._rebuild_from_type") && arguments.size() == 4 &&
      arguments[1]->text == "torch.Tensor" && arguments[0]->kind == ValueKind::kGlobal) {
    return parse_rebuild_call(arguments[0]->text, arguments[2]->items);
  }
  if (callee == "torch._utils._rebuild_device_tensor_from_cpu_tensor" && arguments.size() == 4) {
    auto tensor =
        parse_wrapped_tensor(*arguments[0], /*parameter=*/false, is_true(arguments[3]), depth);
    return tensor && tensor->dtype == as_dtype(*arguments[1]) ? tensor : std::nullopt;
  }
  // The remaining forms predate PyTorch 0.4.1.
  const bool is_parameter = callee == "torch.nn.parameter.Parameter";
  if (is_parameter || callee == "torch.autograd.variable.Variable") {
    if (state.size() == 5)
      return parse_wrapped_tensor(*state[0], is_parameter, is_true(state[3]), depth);
    if (arguments.empty()) return std::nullopt;
    const bool grad = arguments.size() > 1 ? is_true(arguments[1]) : is_parameter;
    return parse_wrapped_tensor(*arguments[0], is_parameter, grad, depth);
  }
  if (callee.ends_with("Tensor") && state.size() == 4) return parse_storage_view(state);
  return parse_rebuild_call(callee, arguments);
}

}  // namespace

FileChunk PickledTensor::chunk(BlobId blob, bool big_endian) const {
  FileChunk chunk{Box::from_shape(shape), blob, storage.offset + to_byte_count(offset, dtype)};
  for (const int64_t stride : strides) chunk.strides.push_back(to_byte_count(stride, dtype));
  const int word = get_word_size(dtype.size > 1 ? dtype : storage.dtype);
  if (big_endian && word > 1) {
    if (dtype.size == 1)
      throw_parse_error(ErrorCode::kInvalid, "has a big-endian storage without a tensor");
    chunk.swap_width = word;
  }
  chunk.sign_flips = sign_flips;
  return chunk;
}

PickledTensor PickledTensor::from_storage_bytes(PickledStorage storage) {
  const int64_t size = storage.size;
  return {std::move(storage), {"uint8", 1}, {size}, {1}};
}

bool is_storage_id(const Value& id) {
  return id.kind == ValueKind::kTuple && id.items.size() >= 5 &&
         id.items[0]->is_string("storage") && id.items[3]->kind == ValueKind::kString;
}

PickledStorage as_storage(const Value& persistent) {
  require(is_storage_id(*persistent.items[0]), "a persistent id is not a storage");
  const Values& id = persistent.items[0]->items;
  require(id[1]->kind == ValueKind::kGlobal, "invalid storage class");
  const std::optional<DType> dtype = get_storage_dtype(id[1]->text);
  if (!dtype) {
    throw_parse_error(ErrorCode::kVersion, "has a storage of the unknown class {}",
                      quote_string(id[1]->text.substr(0, 100)));
  }
  require(id[2]->text.size() <= 512 && id[3]->text.size() <= 512, "invalid storage key");
  PickledStorage storage{
      id[2]->kind == ValueKind::kInt ? std::to_string(id[2]->number) : id[2]->text,
      *dtype,
      !id[1]->text.ends_with("UntypedStorage"),
      parse_location_tag(id[3]->text),
      0,
      to_byte_count(*id[4], *dtype)};
  if (id.size() > 5 && id[5]->items.size() == 3) {
    storage.offset = to_byte_count(*id[5]->items[1], *dtype);
    storage.size = to_byte_count(*id[5]->items[2], *dtype);
  }
  return storage;
}

std::optional<PickledTensor> as_tensor(const Value& value) {
  std::optional<PickledTensor> tensor = parse_tensor(value, 0);
  return tensor && tensor->dtype.name.starts_with('q') ? std::nullopt : tensor;
}

std::optional<PickledSubclass> as_subclass(const Value& value) {
  const Values& arguments = get_arguments(value);
  if (!value.callee().contains("._rebuild_from_type") || arguments.size() != 4 ||
      arguments[0]->kind != ValueKind::kGlobal || arguments[1]->kind != ValueKind::kGlobal) {
    return std::nullopt;
  }
  PickledSubclass subclass{arguments[1]->text,
                           parse_rebuild_call(arguments[0]->text, arguments[2]->items)};
  // torchao's float8 training weights hold their high-precision value, and cast it at all-gather.
  if (subclass.class_name.starts_with("torchao.") &&
      subclass.class_name.ends_with(".WeightWithDynamicFloat8CastTensor")) {
    if (const Value* inner = arguments[3]->find("_tensor")) subclass.elements = as_tensor(*inner);
  }
  return subclass;
}

void normalize_legacy_objects(Graph& graph) {
  for (size_t i = 0, count = graph.size(); i < count; ++i) {
    Value& value = graph[i];
    const Values& arguments = get_arguments(value);
    if (value.callee() == "copyreg._reconstructor" && arguments.size() == 3 &&
        arguments[1]->text == "builtins.object") {
      value.call->callee = arguments[0];
      value.call->arguments = graph.add_tuple({});
      value.call->is_new = true;
    }
    // The legacy format stores a module class's source with its name, only to warn about changes.
    if (value.kind != ValueKind::kPersistent) continue;
    const Values& id = value.items[0]->items;
    if (id.size() == 4 && id[0]->is_string("module") && id[1]->kind == ValueKind::kGlobal) {
      value = {ValueKind::kGlobal, id[1]->number, id[1]->text};
    }
  }
}

}  // namespace ckpt::torch_format
