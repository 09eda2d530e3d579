#include "base/dtype_table.h"

#include <algorithm>
#include <array>
#include <limits>

namespace ckpt {
namespace {

constexpr NumericRange make_float_range(double limit, bool has_infinity = true) {
  return {-limit, limit, has_infinity, /*has_nan=*/true};
}

constexpr NumericRange kFloat64Range = make_float_range(std::numeric_limits<double>::infinity());
constexpr NumericRange kFloat32Range = make_float_range(0x1.ffffffp127);
constexpr NumericRange kFloat16Range = make_float_range(65520);

constexpr auto kDTypeTable = std::to_array<DTypeInfo>({
    {"float32", 4, DTypeKind::kFloat, kFloat32Range},
    {"bfloat16", 2, DTypeKind::kFloat, make_float_range(0x1.ffp127)},
    {"float16", 2, DTypeKind::kFloat, kFloat16Range},
    {"float64", 8, DTypeKind::kFloat, kFloat64Range},
    {"float8_e5m2", 1, DTypeKind::kFloat, make_float_range(61440)},
    {"float8_e5m2fnuz", 1, DTypeKind::kFloat, make_float_range(61440, /*has_infinity=*/false)},
    {"float8_e4m3fn", 1, DTypeKind::kFloat, make_float_range(464, /*has_infinity=*/false)},
    {"float8_e4m3fnuz", 1, DTypeKind::kFloat, make_float_range(248, /*has_infinity=*/false)},
    {"float8_e8m0fnu", 1, DTypeKind::kFloat, {.lower = 0, .upper = 0x1.8p127, .has_nan = true}},
    {"complex32", 4, DTypeKind::kComplex, kFloat16Range},
    {"complex64", 8, DTypeKind::kComplex, kFloat32Range},
    {"complex128", 16, DTypeKind::kComplex, kFloat64Range},
    {"int64", 8, DTypeKind::kInteger, {-0x1.0000000000001p63, 0x1p63}},
    {"int32", 4, DTypeKind::kInteger, {-0x1p31 - 1, 0x1p31}},
    {"int16", 2, DTypeKind::kInteger, {-0x1p15 - 1, 0x1p15}},
    {"int8", 1, DTypeKind::kInteger, {-0x1p7 - 1, 0x1p7}},
    {"uint64", 8, DTypeKind::kInteger, {-1, 0x1p64}},
    {"uint32", 4, DTypeKind::kInteger, {-1, 0x1p32}},
    {"uint16", 2, DTypeKind::kInteger, {-1, 0x1p16}},
    {"uint8", 1, DTypeKind::kInteger, {-1, 0x1p8}},
    {"bool", 1, DTypeKind::kInteger, {-1, 2}},
    {"bcomplex32", 4},
    {"qint32", 4},
    {"qint8", 1},
    {"quint8", 1},
    {"quint4x2", 1},
    {"quint2x4", 1},
    {"bits16", 2},
    {"bits8", 1},
    {"bits1x8", 1},
    {"bits2x4", 1},
    {"bits4x2", 1},
});

// These dtype families have one byte per element. They are matched by pattern, because PyTorch
// keeps adding to them.
bool is_in_one_byte_family(std::string_view name) {
  if (name.starts_with("float8_e") || name.starts_with("float4_e")) return name.size() <= 32;
  if (name.starts_with('u')) name.remove_prefix(1);
  return name.size() == 4 && name.starts_with("int") && name[3] >= '1' && name[3] <= '7';
}

}  // namespace

const DTypeInfo* find_dtype_info(const DType& dtype) {
  const auto* info = std::ranges::find(kDTypeTable, dtype.name, &DTypeInfo::name);
  return info != kDTypeTable.end() && info->size == dtype.size ? info : nullptr;
}

std::optional<DType> find_dtype(std::string_view name) {
  const auto* info = std::ranges::find(kDTypeTable, name, &DTypeInfo::name);
  if (info == kDTypeTable.end() && !is_in_one_byte_family(name)) return std::nullopt;
  return DType{std::string(name), info != kDTypeTable.end() ? info->size : 1};
}

}  // namespace ckpt
