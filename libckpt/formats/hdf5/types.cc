#include "formats/hdf5/types.h"

#include <fmt/format.h>

#include <array>
#include <bit>

namespace ckpt::hdf5 {
namespace {

struct FloatLayout {
  std::string_view name;
  int size;
  size_t exponent_bits;
};

constexpr std::array<FloatLayout, 5> kFloats = {{{"float32", 4, 8},
                                                 {"float64", 8, 11},
                                                 {"float16", 2, 5},
                                                 {"bfloat16", 2, 8},
                                                 {"float8_e5m2", 1, 5}}};

Handle make_float_type(const FloatLayout& layout) {
  Handle type(get_api().H5Tcopy(layout.size == 8 ? get_api().H5T_IEEE_F64LE_g
                                                 : get_api().H5T_IEEE_F32LE_g));
  if (layout.size >= 4) return type;
  const size_t sign = 8 * layout.size - 1;
  const size_t mantissa = sign - layout.exponent_bits;
  check(get_api().H5Tset_fields(type, sign, mantissa, layout.exponent_bits, 0, mantissa));
  check(get_api().H5Tset_size(type, layout.size));
  check(get_api().H5Tset_ebias(type, (1 << (layout.exponent_bits - 1)) - 1));
  return type;
}

Handle make_integer_type(int size, bool is_signed) {
  const std::array types = {get_api().H5T_STD_U8LE_g, get_api().H5T_STD_U16LE_g,
                            get_api().H5T_STD_U32LE_g, get_api().H5T_STD_U64LE_g};
  Handle type(get_api().H5Tcopy(types.at(std::countr_zero(static_cast<unsigned>(size)))));
  if (is_signed) check(get_api().H5Tset_sign(type, H5T_SGN_2));
  return type;
}

bool has_members(hid_t type, std::string_view first, std::string_view second) {
  return get_api().H5Tget_nmembers(type) == 2 && get_member_name(type, 0) == first &&
         get_member_name(type, 1) == second;
}

std::optional<Element> to_complex_element(hid_t type, int size) {
  if (!has_members(type, "r", "i") && !has_members(type, "real", "imag")) return std::nullopt;
  const Handle real(get_api().H5Tget_member_type(type, 0));
  if (get_api().H5Tget_class(real) != H5T_FLOAT) return std::nullopt;
  const std::optional<Element> part = to_element(real);
  if (!part || !part->dtype.name.starts_with("float") || part->dtype.size == 1 ||
      2 * part->dtype.size != size || get_api().H5Tget_member_offset(type, 0) != 0 ||
      get_api().H5Tequal(real, Handle(get_api().H5Tget_member_type(type, 1))) <= 0) {
    return std::nullopt;
  }
  return Element{{fmt::format("complex{}", 8 * size), size}, part->swap_width};
}

}  // namespace

std::string get_member_name(hid_t type, unsigned index) {
  char* text = get_api().H5Tget_member_name(type, index);
  if (text == nullptr) throw_hdf5_error();
  std::string name = text;
  get_api().H5free_memory(text);
  return name;
}

std::optional<Element> to_element(hid_t type) {
  const size_t bytes = get_api().H5Tget_size(type);
  if (!std::has_single_bit(bytes) || bytes > 16) return std::nullopt;
  const auto size = static_cast<int>(bytes);
  const H5T_class_t type_class = get_api().H5Tget_class(type);
  if (type_class == H5T_COMPOUND) return to_complex_element(type, size);
  if (type_class == H5T_ENUM) {
    if (size == 1 && has_members(type, "FALSE", "TRUE")) return Element{{"bool", 1}};
    const std::optional<Element> base = to_element(Handle(get_api().H5Tget_super(type)));
    return base && base->dtype.size == size && !base->is_padded ? base : std::nullopt;
  }
  if (size > 8 ||
      (type_class != H5T_INTEGER && type_class != H5T_FLOAT && type_class != H5T_BITFIELD)) {
    return std::nullopt;
  }
  const H5T_order_t order = get_api().H5Tget_order(type);
  const int swap_width = order == H5T_ORDER_BE && size > 1 ? size : 0;
  if (type_class != H5T_FLOAT) {
    const bool is_signed = type_class == H5T_INTEGER && get_api().H5Tget_sign(type) == H5T_SGN_2;
    return Element{{fmt::format("{}int{}", is_signed ? "" : "u", 8 * size), size},
                   swap_width,
                   get_api().H5Tget_precision(type) != 8 * bytes};
  }
  for (const FloatLayout& layout : kFloats) {
    if (layout.size != size) continue;
    const Handle candidate = make_float_type(layout);
    if (order == H5T_ORDER_BE) check(get_api().H5Tset_order(candidate, order));
    if (get_api().H5Tequal(candidate, type) > 0) {
      return Element{{std::string(layout.name), size}, swap_width};
    }
  }
  return Element{{size == 8 ? "float64" : "float32", size == 8 ? 8 : 4}, 0, true};
}

std::optional<Handle> make_type(const DType& dtype) {
  for (const FloatLayout& layout : kFloats) {
    if (layout.name == dtype.name && layout.size == dtype.size) return make_float_type(layout);
  }
  const std::string bits = std::to_string(8 * dtype.size);
  if (dtype.size <= 8 && (dtype.name == "int" + bits || dtype.name == "uint" + bits)) {
    return make_integer_type(dtype.size, dtype.name[0] == 'i');
  }
  if (dtype == DType{"bool", 1}) {
    Handle type(get_api().H5Tenum_create(make_integer_type(1, true)));
    for (const int8_t value : std::array<int8_t, 2>{0, 1}) {
      check(get_api().H5Tenum_insert(type, value != 0 ? "TRUE" : "FALSE", &value));
    }
    return type;
  }
  if (dtype.name != "complex" + bits) return std::nullopt;
  const auto part = make_type({fmt::format("float{}", 4 * dtype.size), dtype.size / 2});
  if (!part) return std::nullopt;
  Handle type(get_api().H5Tcreate(H5T_COMPOUND, dtype.size));
  check(get_api().H5Tinsert(type, "r", 0, *part));
  check(get_api().H5Tinsert(type, "i", dtype.size / 2, *part));
  return type;
}

Handle make_string_type(size_t size) {
  Handle type(get_api().H5Tcopy(get_api().H5T_C_S1_g));
  check(get_api().H5Tset_size(type, size));
  check(size == H5T_VARIABLE ? get_api().H5Tset_cset(type, H5T_CSET_UTF8)
                             : get_api().H5Tset_strpad(type, H5T_STR_NULLPAD));
  return type;
}

std::optional<Dims> get_shape(hid_t space) {
  if (get_api().H5Sget_simple_extent_type(space) == H5S_NULL) return std::nullopt;
  std::array<hsize_t, H5S_MAX_RANK> extents{};
  const int count = check(get_api().H5Sget_simple_extent_dims(space, extents.data(), nullptr));
  return Dims(extents.begin(), extents.begin() + count);
}

Handle make_dataspace(const Dims& shape) {
  const std::vector<hsize_t> extents(shape.begin(), shape.end());
  return Handle(
      get_api().H5Screate_simple(static_cast<int>(shape.size()), extents.data(), nullptr));
}

}  // namespace ckpt::hdf5
