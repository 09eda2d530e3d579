#include "formats/torch/numpy.h"

#include <algorithm>
#include <array>
#include <numeric>

namespace ckpt::torch_format {
namespace {

using Pair = std::pair<std::string_view, std::string_view>;
constexpr std::array kNumpyDtypes = {
    Pair{"|b1", "bool"},      Pair{"|i1", "int8"},        Pair{"|u1", "uint8"},
    Pair{"<i2", "int16"},     Pair{"<u2", "uint16"},      Pair{"<i4", "int32"},
    Pair{"<u4", "uint32"},    Pair{"<i8", "int64"},       Pair{"<u8", "uint64"},
    Pair{"<f2", "float16"},   Pair{"<f4", "float32"},     Pair{"<f8", "float64"},
    Pair{"<c8", "complex64"}, Pair{"<c16", "complex128"},
};

// NumPy 2 moved numpy.core to numpy._core.
bool is_numpy_call(const Value& value, std::string_view function) {
  const std::string_view callee = value.callee();
  const size_t rest = callee.size() - function.size();
  return callee.ends_with(function) &&
         (callee.substr(0, rest) == "numpy.core." || callee.substr(0, rest) == "numpy._core.");
}

const Values& get_state(const Value& value) {
  static const Values none;
  return value.call && !value.call->states.empty() ? value.call->states.back()->items : none;
}

Node make_padding_field(int64_t size) {
  return make_tuple_node({Node::string(""), Node::string(fmt::format("|V{}", size))});
}

int64_t get_item_size(const Value& dtype) {
  const Values& state = get_state(dtype);
  if (state.size() < 8 || get_arguments(dtype).empty()) return -1;
  const int64_t size = state[5]->number >= 0
                           ? state[5]->number
                           : std::strtoll(get_arguments(dtype)[0]->text.c_str() + 1, nullptr, 10);
  return size <= INT32_MAX ? size : -1;
}

// In a dtype's state tuple, index 2 is the subarray, 3 the field names and 4 the fields.
std::optional<Node> decode_fields(const Value& dtype, AllocationLimit& allocation_limit,
                                  int depth) {
  const Values& state = get_state(dtype);
  Node fields = Node::list();
  int64_t end = 0;
  for (const Value* name : state[3]->items) {
    allocation_limit.charge(4 * sizeof(Node) + name->text.size() + state[4]->items.size());
    const Value* field = name->kind == ValueKind::kString ? state[4]->find(name->text) : nullptr;
    if (field == nullptr || field->items.size() != 2) return std::nullopt;
    const Value& type = *field->items[0];
    const int64_t offset = field->items[1]->number;
    if (offset < end || offset > INT32_MAX || get_item_size(type) < 0) return std::nullopt;
    if (offset > end) fields.children.push_back(make_padding_field(offset - end));
    end = offset + get_item_size(type);
    const Values& subarray = get_state(type)[2]->items;
    std::optional<Node> element =
        as_numpy_dtype(subarray.size() == 2 ? *subarray[0] : type, allocation_limit, depth + 1);
    const std::optional<Dims> shape = subarray.size() == 2 ? as_dims(*subarray[1]) : Dims();
    if (!element || !shape || element->text == "|O") return std::nullopt;
    Node entry = make_tuple_node({Node::string(name->text), std::move(*element)});
    if (!shape->empty()) entry.children.push_back(make_shape_node(*shape));
    fields.children.push_back(std::move(entry));
  }
  if (get_item_size(dtype) > end)
    fields.children.push_back(make_padding_field(get_item_size(dtype) - end));
  return fields;
}

// Returns a unit such as "[ns]" or "[10s]" from the metadata of a datetime or timedelta dtype.
std::optional<std::string> decode_time_unit(const Value& metadata,
                                            AllocationLimit& allocation_limit) {
  if (metadata.items.size() != 2 || metadata.items[1]->items.size() < 2) return std::nullopt;
  const Values& parts = metadata.items[1]->items;
  const std::optional<std::string> unit = parts[0]->kind == ValueKind::kString
                                              ? parts[0]->text.substr(0, 8)
                                              : as_bytes(*parts[0], allocation_limit);
  if (!unit || unit->size() > 8 || !pickle::is_utf8(*unit)) return std::nullopt;
  if (unit == "generic") return "";
  return parts[1]->number == 1 ? fmt::format("[{}]", *unit)
                               : fmt::format("[{}{}]", parts[1]->number, *unit);
}

std::optional<PickledArray> make_array(const Value& dtype, std::optional<Dims> shape,
                                       const Value* data, bool fortran,
                                       AllocationLimit& allocation_limit) {
  std::optional<Node> descriptor = as_numpy_dtype(dtype, allocation_limit);
  if (!descriptor || !shape) return std::nullopt;
  int64_t count = 1;
  for (const int64_t extent : *shape) {
    require(extent >= 0 && !__builtin_mul_overflow(count, std::max<int64_t>(extent, 1), &count) &&
                count <= INT64_MAX / 64,
            "invalid array shape");
  }
  Dims axes(shape->size());
  std::iota(axes.begin(), axes.end(), 0);
  if (fortran) std::ranges::reverse(axes);
  return PickledArray{std::move(*descriptor), std::move(*shape), data, std::move(axes)};
}

}  // namespace

Dims PickledArray::strides(int64_t element_size) const {
  Dims result(shape.size());
  for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) {
    result[*axis] = element_size;
    element_size *= std::max<int64_t>(shape[*axis], 1);
  }
  return result;
}

std::optional<std::string> as_bytes(const Value& value, AllocationLimit& allocation_limit) {
  const Values& arguments = get_arguments(value);
  const std::string_view callee = value.callee();
  if (value.kind == ValueKind::kBytes || value.kind == ValueKind::kByteArray ||
      (value.kind == ValueKind::kString && value.number == 1)) {
    allocation_limit.charge(value.text.size());
    return value.text;
  }
  const bool is_type = callee == "builtins.bytes" || callee == "builtins.bytearray";
  if (is_type && arguments.empty()) return "";
  if (is_type && arguments.size() == 1 && !arguments[0]->callee().starts_with("builtins.")) {
    return as_bytes(*arguments[0], allocation_limit);
  }
  if ((!is_type && callee != "_codecs.encode") || arguments.size() != 2 ||
      arguments[0]->kind != ValueKind::kString ||
      !(arguments[1]->is_string("latin1") || arguments[1]->is_string("latin-1"))) {
    return std::nullopt;
  }
  const std::string& text = arguments[0]->text;
  allocation_limit.charge(text.size());
  std::string bytes(text.size(), '\0');
  size_t count = 0;
  for (size_t offset = 0; offset < text.size(); ++offset) {
    const auto lead = static_cast<uint8_t>(text[offset]);
    if (lead > 0xc3) return std::nullopt;
    bytes[count++] = static_cast<char>(lead < 0x80 ? lead : lead << 6 | (text[++offset] & 0x3f));
  }
  bytes.resize(count);
  return bytes;
}

std::optional<Node> as_numpy_dtype(const Value& value, AllocationLimit& allocation_limit,
                                   int depth) {
  const Values& arguments = get_arguments(value);
  if (is_numpy_call(value, "_internal._convert_to_stringdtype_kwargs") && arguments.size() == 1 &&
      arguments[0]->number == 1) {
    return Node::string("T");
  }
  if (value.callee() != "numpy.dtype" || arguments.empty() || depth > 16 ||
      arguments[0]->kind != ValueKind::kString || arguments[0]->text.size() > 32) {
    return std::nullopt;
  }
  const std::string& code = arguments[0]->text;
  const Values& state = get_state(value);
  if (state.empty()) return Node::string(code);
  if (state.size() < 8 || code.empty() || state[1]->text.size() != 1 ||
      state[1]->kind != ValueKind::kString || state[2]->kind != ValueKind::kNone) {
    return std::nullopt;
  }
  if (state[3]->kind != ValueKind::kNone) return decode_fields(value, allocation_limit, depth);
  if (code[0] == 'O') return Node::string("|O");
  std::optional<std::string> unit = "";
  if (state.size() > 8) unit = decode_time_unit(*state[8], allocation_limit);
  if (!unit) return std::nullopt;
  return Node::string((state[1]->text == "=" ? "<" : state[1]->text) + code + *unit);
}

std::optional<PickledArray> as_array(const Value& value, AllocationLimit& allocation_limit) {
  const Values& arguments = get_arguments(value);
  const Values& state = get_state(value);
  if (is_numpy_call(value, "multiarray._reconstruct") && !arguments.empty() && state.size() == 5 &&
      (arguments[0]->text == "numpy.ndarray" || arguments[0]->text == "numpy.memmap")) {
    return make_array(*state[2], as_dims(*state[1]), state[4], state[3]->number != 0,
                      allocation_limit);
  }
  std::optional<PickledArray> array;
  if (is_numpy_call(value, "multiarray.scalar") && arguments.size() == 2) {
    array = make_array(*arguments[0], Dims(), arguments[1], /*fortran=*/false, allocation_limit);
    if (array) array->is_scalar = true;
  } else if (is_numpy_call(value, "numeric._frombuffer") && arguments.size() >= 4) {
    array = make_array(*arguments[1], as_dims(*arguments[2]), arguments[0],
                       arguments[3]->is_string("F"), allocation_limit);
    if (array && arguments[3]->is_string("K")) {  // The shape is in storage order.
      const std::optional<Dims> axes = arguments.size() > 4 ? as_dims(*arguments[4]) : std::nullopt;
      if (!axes || !std::ranges::is_permutation(*axes, array->axes)) return std::nullopt;
      const Dims stored = array->shape;
      for (size_t d = 0; d < stored.size(); ++d) {
        array->shape[d] = stored[(*axes)[d]];
        array->axes[(*axes)[d]] = static_cast<int64_t>(d);
      }
    }
  }
  return array;
}

std::string to_row_major(const PickledArray& array, std::string bytes) {
  if (std::ranges::is_sorted(array.axes) || bytes.empty()) return bytes;
  const int64_t count = count_elements(array.shape);
  const int64_t size = std::ssize(bytes) / count;
  const Dims strides = array.strides(size);
  std::string result;
  result.reserve(bytes.size());
  for (int64_t index = 0; index < count; ++index) {
    int64_t offset = 0;
    for (int64_t rest = index, d = std::ssize(strides) - 1; d >= 0; rest /= array.shape[d--]) {
      offset += rest % array.shape[d] * strides[d];
    }
    result.append(bytes, offset, size);
  }
  return result;
}

std::optional<DType> to_torch_dtype(const Node& descriptor) {
  const auto* row = std::ranges::find(kNumpyDtypes, descriptor.text, &Pair::first);
  return row != kNumpyDtypes.end() ? find_dtype(row->second) : std::nullopt;
}

std::optional<std::string> to_numpy_descriptor(const DType& dtype) {
  const auto* row = std::ranges::find(kNumpyDtypes, dtype.name, &Pair::second);
  return row != kNumpyDtypes.end() ? std::optional<std::string>(row->first) : std::nullopt;
}

}  // namespace ckpt::torch_format
