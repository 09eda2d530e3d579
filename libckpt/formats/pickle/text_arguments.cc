#include "formats/pickle/text_arguments.h"

#include <bit>
#include <charconv>

#include "formats/pickle/input.h"

namespace ckpt::pickle {
namespace {

// Python's limit for decimal integers, whose conversion takes quadratic time.
constexpr size_t kMaxDigits = 4300;

uint32_t consume_hex(std::string_view& text, size_t digits) {
  uint32_t value = 0;
  require(
      digits <= text.size() &&
          std::from_chars(text.data(), text.data() + digits, value, 16).ptr == text.data() + digits,
      "invalid escape in a pickled string");
  text.remove_prefix(digits);
  return value;
}

}  // namespace

Value* parse_integer(Graph& graph, std::string_view line) {
  if (line == "00" || line == "01") return graph.add_boolean(line == "01");
  if (line.ends_with('L')) line.remove_suffix(1);
  Value* value = line.size() <= kMaxDigits ? parse_digits(graph, line, 10) : nullptr;
  require(value != nullptr, "invalid pickled integer");
  return value;
}

Value* parse_float(Graph& graph, std::string_view line) {
  double value = 0;
  const auto [end, error] = std::from_chars(line.data(), line.data() + line.size(), value);
  require(error == std::errc() && end == line.data() + line.size(), "invalid pickled float");
  return graph.add(ValueKind::kFloat, std::bit_cast<int64_t>(value));
}

std::string parse_string_literal(std::string_view line) {
  require(line.size() >= 2 && line.front() == line.back() && (line[0] == '\'' || line[0] == '"'),
          "invalid quotes in a pickled string");
  line = line.substr(1, line.size() - 2);
  constexpr std::string_view kEscapes = "nrt\\'\"";
  constexpr std::string_view kUnescaped = "\n\r\t\\'\"";
  std::string bytes;
  while (!line.empty()) {
    const size_t escape = line.size() > 1 && line[0] == '\\' ? kEscapes.find(line[1]) : SIZE_MAX;
    if (line.starts_with("\\x")) {
      line.remove_prefix(2);
      bytes += static_cast<char>(consume_hex(line, 2));
    } else {
      bytes += escape != SIZE_MAX ? kUnescaped[escape] : line[0];
      line.remove_prefix(escape != SIZE_MAX ? 2 : 1);
    }
  }
  return bytes;
}

std::string parse_unicode(std::string_view line) {
  std::string text;
  while (!line.empty()) {
    const size_t digits = line.starts_with("\\u") ? 4 : line.starts_with("\\U") ? 8 : 0;
    const auto first = static_cast<uint8_t>(line[0]);
    line.remove_prefix(digits > 0 ? 2 : 1);
    const uint32_t code_point = digits > 0 ? consume_hex(line, digits) : first;
    require(code_point <= 0x10ffff, "invalid escape in a pickled string");
    append_utf8(text, code_point);
  }
  return text;
}

}  // namespace ckpt::pickle
