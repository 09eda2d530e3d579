#include "formats/torch/common.h"

#include <charconv>

#include "base/strings.h"
#include "formats/file_source.h"

namespace ckpt::torch_format {

void throw_with_path(const Path& path, const pickle::ParseError& error) {
  std::string_view hint = "If you trust it, load it with PyTorch and save what you need.";
  if (error.code() == ErrorCode::kDamaged) hint = kDownloadHint;
  if (error.code() == ErrorCode::kVersion) hint = "Upgrade libckpt.";
  if (error.hint != nullptr) hint = error.hint;
  throw_error(error.code(), "{} {}. {}", quote_string(path.native()), error.what(), hint);
}

Device parse_location_tag(std::string_view location) {
  if (location == "cuda") return {0};
  if (!location.starts_with("cuda:")) return Device::host();
  int16_t index = -1;
  std::from_chars(location.begin() + 5, location.end(), index);
  require(index >= 0, "invalid device tag");
  return {index};
}

std::optional<Dims> as_dims(const Value& value) {
  const bool is_size = value.callee() == "torch.Size" && get_arguments(value).size() == 1;
  const Value& items = is_size ? *get_arguments(value)[0] : value;
  if (!items.is_sequence() || items.items.size() > kMaxDimensions) return std::nullopt;
  Dims dims;
  for (const Value* item : items.items) {
    if (item->kind != ValueKind::kInt) return std::nullopt;
    dims.push_back(item->number);
  }
  return dims;
}

const Values& get_arguments(const Value& value) {
  static const Values none;
  return value.call ? value.call->arguments->items : none;
}

}  // namespace ckpt::torch_format
