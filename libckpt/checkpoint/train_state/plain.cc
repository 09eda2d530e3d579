#include "ckpt/checkpoint/plain.h"

#include <charconv>
#include <cmath>
#include <cstring>

#include "base/strings.h"
#include "base/throw_error.h"
#include "formats/pickle/graph.h"
#include "state/names.h"

namespace ckpt {
namespace {

bool is_record(const Node& node, std::string_view type, size_t child_count) {
  return node.kind == Kind::kRecord && node.text == type && node.children.size() == child_count;
}

// Converts a NumPy scalar to a number node. Returns any other node without its children.
Node unwrap_numpy_scalar(const Node& node) {
  Node result = node.copy_without_children();
  if (!is_record(node, "numpy.scalar", 3)) return result;
  const auto read = [&]<class T>(std::string_view description, T value) {
    const std::string& bytes = node.children[2].text;
    if (node.children[0].text != description || bytes.size() != sizeof value) return;
    std::memcpy(&value, bytes.data(), sizeof value);
    result = Plain<T>::write(value);
  };
  read("<f8", double{});
  read("<f4", float{});
  read("<i8", int64_t{});
  read("<i4", int32_t{});
  read("|b1", uint8_t{});
  return result;
}

std::optional<int64_t> to_integer(const Node& node) {
  const Node number = unwrap_numpy_scalar(node);
  if (number.kind == Kind::kInt || number.kind == Kind::kBool) return number.number;
  const auto value = std::bit_cast<double>(number.number);
  if (number.kind != Kind::kFloat || !(std::abs(value) <= 0x1p53) || value != std::floor(value)) {
    return std::nullopt;
  }
  return static_cast<int64_t>(value);
}

std::string format_saved_type(const Node& node) {
  switch (node.kind) {
    case Kind::kNone:
      return "None";
    case Kind::kBool:
    case Kind::kInt:
    case Kind::kFloat:
      return format_key_name(node);
    case Kind::kString:
    case Kind::kBytes:
      return "text";
    case Kind::kTensor:
      return "a tensor";
    case Kind::kList:
      return fmt::format("a list of {}", node.children.size());
    case Kind::kDict:
      return fmt::format("a dict of {}", node.children.size() / 2);
    case Kind::kByRank:
      return "one value for each rank";
    default:
      return "Python's " +
             quote_string(is_record(node, tag::kPickle, 3) ? node.children[0].text : node.text);
  }
}

}  // namespace

void throw_type_mismatch(const Node& saved, const std::string& name,
                         const std::string& target_type) {
  throw_error(
      ErrorCode::kMismatch,
      "{} was saved as {}, but the target value is {}. Give it a matching type, or exclude it.",
      format_entry_name(name), format_saved_type(saved), target_type);
}

namespace plain {

Node from_unsigned(uint64_t value) {
  if (value <= INT64_MAX) return Node::integer(static_cast<int64_t>(value));
  return {Kind::kRecord, 0, "int", {Node::string(fmt::format("{:#x}", value))}};
}

Node from_text(const std::string& text) {
  return {pickle::is_utf8(text) ? Kind::kString : Kind::kBytes, 0, text};
}

int64_t to_signed(const Node& node, const std::string& name, int64_t min_value, int64_t max_value) {
  const std::optional<int64_t> value = to_integer(node);
  if (value && *value >= min_value && *value <= max_value) return *value;
  throw_type_mismatch(node, name, fmt::format("an integer from {} to {}", min_value, max_value));
}

uint64_t to_unsigned(const Node& node, const std::string& name, uint64_t max_value) {
  const std::optional<int64_t> signed_value = to_integer(node);
  if (signed_value && *signed_value >= 0 && std::cmp_less_equal(*signed_value, max_value))
    return *signed_value;
  if (is_record(node, "int", 1) && node.children[0].text.starts_with("0x")) {
    const std::string& text = node.children[0].text;
    uint64_t value = 0;
    const auto [end, error] = std::from_chars(&text[2], text.data() + text.size(), value, 16);
    if (error == std::errc() && end == text.data() + text.size() && value <= max_value)
      return value;
  }
  throw_type_mismatch(node, name, fmt::format("an integer from 0 to {}", max_value));
}

double to_double(const Node& node, const std::string& name) {
  const Node number = unwrap_numpy_scalar(node);
  if (number.kind == Kind::kFloat) return std::bit_cast<double>(number.number);
  if (number.kind != Kind::kInt && number.kind != Kind::kBool)
    throw_type_mismatch(node, name, "a number");
  return static_cast<double>(number.number);
}

std::string to_text(const Node& node, const std::string& name) {
  const Node& text = is_record(node, "path", 1) ? node.children[0] : node;
  if (text.kind != Kind::kString && text.kind != Kind::kBytes)
    throw_type_mismatch(node, name, "text");
  return text.text;
}

const std::vector<Node>& get_items(const Node& node, const std::string& name,
                                   std::optional<size_t> count) {
  const bool is_list =
      node.kind == Kind::kList || (node.kind == Kind::kRecord && node.text == "torch.Size");
  if (is_list && count.value_or(node.children.size()) == node.children.size()) return node.children;
  throw_type_mismatch(node, name, count ? fmt::format("a list of {}", *count) : "a list");
}

}  // namespace plain
}  // namespace ckpt
