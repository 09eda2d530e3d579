#include "formats/torch/dtypes.h"

#include <algorithm>
#include <array>

#include "base/dtype_table.h"
#include "base/strings.h"

namespace ckpt::torch_format {
namespace {

struct StorageClass {
  std::string_view dtype;
  std::string_view name;
};

constexpr auto kStorageClasses = std::to_array<StorageClass>({
    {"float32", "FloatStorage"},
    {"float64", "DoubleStorage"},
    {"float16", "HalfStorage"},
    {"bfloat16", "BFloat16Storage"},
    {"int64", "LongStorage"},
    {"int32", "IntStorage"},
    {"int16", "ShortStorage"},
    {"int8", "CharStorage"},
    {"uint8", "ByteStorage"},
    {"bool", "BoolStorage"},
    {"complex64", "ComplexFloatStorage"},
    {"complex128", "ComplexDoubleStorage"},
    {"qint8", "QInt8Storage"},
    {"qint32", "QInt32Storage"},
    {"quint8", "QUInt8Storage"},
    {"quint4x2", "QUInt4x2Storage"},
    {"quint2x4", "QUInt2x4Storage"},
});

}  // namespace

std::optional<DType> as_dtype(const pickle::Value& value) {
  if (value.kind != pickle::ValueKind::kGlobal || !value.text.starts_with("torch."))
    return std::nullopt;
  return find_dtype(std::string_view(value.text).substr(6));
}

std::optional<DType> get_storage_dtype(std::string_view class_name) {
  const std::string_view name = class_name.substr(class_name.rfind('.') + 1);
  if (name == "UntypedStorage" || name == "_UntypedStorage") return find_dtype("uint8");
  const auto* row = std::ranges::find(kStorageClasses, name, &StorageClass::name);
  if (!name.ends_with("Storage") || name.size() > 64) return std::nullopt;
  if (row != kStorageClasses.end()) return find_dtype(row->dtype);
  // LibTorch also has storage classes for the newer dtypes.
  const std::string dtype = to_lower_case(name.substr(0, name.rfind("Storage")));
  return find_dtype(dtype == "complexhalf" ? "complex32" : dtype);
}

std::string_view get_storage_class(const DType& dtype) {
  const auto* row = std::ranges::find(kStorageClasses, dtype.name, &StorageClass::dtype);
  return row != kStorageClasses.end() ? row->name : "";
}

int get_word_size(const DType& dtype) {
  return dtype.name.contains("complex") ? dtype.size / 2 : dtype.size;
}

}  // namespace ckpt::torch_format
