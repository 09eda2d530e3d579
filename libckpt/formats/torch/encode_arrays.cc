// Encoder's functions for tensors, storages and NumPy values.
#include <bit>
#include <cctype>

#include "base/strings.h"
#include "formats/limits.h"
#include "formats/pickle/input.h"
#include "formats/torch/encoder.h"
#include "formats/torch/numpy.h"
#include "tensor/cast.h"

namespace ckpt::torch_format {
namespace {

// NumPy arrays and bytes are embedded in the pickle, which is held in memory. Beyond this total
// size they are written as tensors.
constexpr int64_t kMaxPickledArrayBytes = 64 << 20;

// LibTorch has a storage class for every scalar type: "UInt16Storage", "Float8_e5m2Storage".
std::string get_script_storage_class(const DType& dtype) {
  if (dtype.name == "complex32") return "ComplexHalfStorage";
  std::string name = dtype.name + "Storage";
  const size_t capitals = name.starts_with("uint") || name.starts_with("bcomplex") ? 2 : 1;
  for (size_t i = 0; i < capitals; ++i) name[i] = static_cast<char>(std::toupper(name[i]));
  return name;
}

// Returns the Python scalar that exactly equals a NumPy scalar, or null if there is none.
Value* to_python_scalar(Graph& graph, const Node& descriptor, const std::string& bytes) {
  const std::optional<DType> dtype = to_torch_dtype(descriptor);
  if (!dtype || std::ssize(bytes) != dtype->size) return nullptr;
  if (dtype->name == "bool") return graph.add_boolean(bytes[0] != 0);
  if (dtype->name.starts_with("int")) return pickle::decode_integer(graph, bytes);
  if (dtype->name.starts_with("uint")) return pickle::decode_integer(graph, bytes + '\0');
  if (!is_floating(*dtype)) return nullptr;
  double value = 0;
  to_doubles(*dtype, reinterpret_cast<const std::byte*>(bytes.data()), {&value, 1});
  return graph.add(ValueKind::kFloat, std::bit_cast<int64_t>(value));
}

}  // namespace

Value* Encoder::encode_storage(TensorId id, const TensorInfo& info, const DType* type,
                               const std::string& name) {
  std::string class_name(type != nullptr ? get_storage_class(*type) : "");
  if (class_name.empty() && type != nullptr && dialect_ == pickle::Dialect::kScript) {
    class_name = get_script_storage_class(*type);
  }
  const bool typed = !class_name.empty();
  Value* reference = graph_.add_tuple(
      {intern_string("storage"),
       typed ? intern_global("torch", class_name)
             : intern_global("torch.storage", "UntypedStorage"),
       graph_.add_string(get_storage_key_(id, name)), intern_string(info.device().name()),
       graph_.add_integer(info.bytes() / (typed ? type->size : 1))});
  return graph_.add(ValueKind::kPersistent, {reference});
}

Value* Encoder::encode_dense_tensor(TensorId id, const TensorInfo& info, bool requires_grad,
                                    const std::string& name) {
  if (find_dtype(info.dtype.name) != info.dtype || info.dtype.name.starts_with('q')) {
    throw_unwritable(name, fmt::format("has the dtype {}", quote_string(info.dtype.name)));
  }
  check_dimension_count(info, name);
  Dims strides(info.shape.size(), 1);
  for (size_t d = strides.size(); d > 1; --d) {
    strides[d - 2] = strides[d - 1] * std::max<int64_t>(info.shape[d - 1], 1);
  }
  Values arguments = {encode_storage(id, info, &info.dtype, name),
                      graph_.add_integer(0),
                      graph_.add_integers(info.shape),
                      graph_.add_integers(strides),
                      graph_.add_boolean(requires_grad),
                      graph_.add_call(intern_global("collections", "OrderedDict"), {})};
  const bool typed = !get_storage_class(info.dtype).empty() || dialect_ == pickle::Dialect::kScript;
  if (!typed) arguments.push_back(intern_global("torch", info.dtype.name));
  return graph_.add_call(
      intern_global("torch._utils", typed ? "_rebuild_tensor_v2" : "_rebuild_tensor_v3"),
      std::move(arguments));
}

Value* Encoder::encode_tensor(const Node& node, const std::string& name) {
  const bool is_host_value = node.text == "numpy" || node.text == "bytes";
  // An array inside an opaque object must stay an array, even if it is a tensor elsewhere.
  Value*& value =
      tensors_[{node.number, node.text + (is_host_value && object_depth_ > 0 ? "!" : "")}];
  if (value != nullptr) return value;
  if (is_host_value && (value = encode_host_value(node, name)) != nullptr) return value;
  exact_ = exact_ && !is_host_value;
  const TensorInfo& info = source_.tensor(node.number);
  if (!node.text.ends_with("parameter")) {
    return value = encode_dense_tensor(node.number, info, node.text == "requires_grad", name);
  }
  return value =
             graph_.add_call(intern_global("torch._utils", "_rebuild_parameter"),
                             {encode_dense_tensor(node.number, info, /*requires_grad=*/false, name),
                              graph_.add_boolean(node.text == "parameter"),
                              graph_.add_call(intern_global("collections", "OrderedDict"), {})});
}

Value* Encoder::encode_host_value(const Node& node, const std::string& name) {
  const TensorInfo& info = source_.tensor(node.number);
  const std::optional<std::string> descriptor = to_numpy_descriptor(info.dtype);
  const bool is_within_limit = inline_bytes_ + info.bytes() <= kMaxPickledArrayBytes;
  const bool should_embed =
      object_depth_ > 0 || (is_within_limit && (keep_numpy_ || node.text == "bytes"));
  if (!descriptor || !should_embed) return nullptr;
  if ((inline_bytes_ += info.bytes()) > pickle::kMaxBytes) {
    throw_unwritable(name, "is an array within an object, and too large for a pickle");
  }
  Value* data = graph_.add(ValueKind::kBytes, 0, std::string(info.bytes(), '\0'));
  const Read read{node.number,
                  View::make_dense(data->text.data(), Box::from_shape(info.shape), info.dtype.size),
                  name};
  source_.read({&read, 1}, {});
  if (node.text == "bytes") return data;
  return encode_numpy_array(encode_numpy_dtype(Node::string(*descriptor), name),
                            graph_.add_integers(info.shape), data);
}

Value* Encoder::encode_numpy_dtype(const Node& descriptor, const std::string& name) {
  if (descriptor.text == "T") {
    return graph_.add_call(intern_global("numpy._core._internal", "_convert_to_stringdtype_kwargs"),
                           {graph_.add_integer(1)});
  }
  if (descriptor.kind == Kind::kString) {
    return graph_.add_call(intern_global("numpy", "dtype"), {encode(descriptor, name)});
  }
  return graph_.add_call(intern_global("numpy.lib.format", "descr_to_dtype"),
                         {encode(descriptor, name)});
}

Value* Encoder::encode_numpy_array(Value* dtype, Value* shape, Value* data) {
  Value* array = graph_.add_call(intern_global("numpy._core.multiarray", "_reconstruct"),
                                 {intern_global("numpy", "ndarray"), graph_.add_integers({0}),
                                  graph_.add(ValueKind::kBytes, 0, "b")});
  array->call->states = {
      graph_.add_tuple({graph_.add_integer(1), shape, dtype, graph_.add_boolean(false), data})};
  return array;
}

Value* Encoder::encode_numpy_record(const Node& node, const std::string& name) {
  const std::vector<Node>& parts = node.children;
  if (parts.empty()) return nullptr;
  if (node.text == "numpy.objects" || node.text == "numpy.strings") {
    if (parts.size() != 2) return nullptr;
    return encode_numpy_array(
        encode_numpy_dtype(Node::string(node.text == "numpy.objects" ? "|O" : "T"), name),
        encode(parts[0], name), encode(parts[1], name));
  }
  exact_ = exact_ && parts[0].kind == Kind::kString;
  if (node.text == "numpy.dtype") return encode_numpy_dtype(parts[0], name);
  if (parts.size() != 3) return nullptr;
  const bool is_scalar = node.text == "numpy.scalar";
  if (is_scalar && !keep_numpy_ && object_depth_ == 0) {
    if (Value* value = to_python_scalar(graph_, parts[0], parts[2].text)) {
      exact_ = false;
      return value;
    }
  }
  ++object_depth_;  // The data may be a tensor node, and must be encoded as bytes.
  Value* data = encode(parts[2], name);
  --object_depth_;
  Value* dtype = encode_numpy_dtype(parts[0], name);
  if (is_scalar)
    return graph_.add_call(intern_global("numpy._core.multiarray", "scalar"), {dtype, data});
  return node.text == "numpy.array" ? encode_numpy_array(dtype, encode(parts[1], name), data)
                                    : nullptr;
}

}  // namespace ckpt::torch_format
