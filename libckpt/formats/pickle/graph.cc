#include "formats/pickle/graph.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cstring>

namespace ckpt::pickle {
namespace {

bool is_negative(std::string_view bytes) { return !bytes.empty() && (bytes.back() & 0x80) != 0; }

void negate(std::string& bytes) {
  unsigned carry = 1;
  for (char& byte : bytes) {
    carry += static_cast<uint8_t>(~byte);
    byte = static_cast<char>(carry);
    carry >>= 8;
  }
}

}  // namespace

const Value* Value::find(std::string_view key) const {
  const Value* dict = call && !call->states.empty() ? call->states.back() : this;
  for (size_t i = dict->kind == ValueKind::kDict ? dict->items.size() : 0; i > 0; i -= 2) {
    if (dict->items[i - 2]->is_string(key)) return dict->items[i - 1];
  }
  return nullptr;
}

Value* Graph::add(ValueKind kind, int64_t number, std::string text) {
  return &values_.emplace_back(Value{kind, number, std::move(text)});
}

Value* Graph::add(ValueKind kind, Values items) {
  return &values_.emplace_back(Value{kind, 0, {}, std::move(items)});
}

Value* Graph::add_integers(const std::vector<int64_t>& values) {
  Value* tuple = add_tuple({});
  for (const int64_t value : values) tuple->items.push_back(add_integer(value));
  return tuple;
}

Value* Graph::add_global(std::string_view module, std::string_view name) {
  return add(ValueKind::kGlobal, std::ssize(module), fmt::format("{}.{}", module, name));
}

Value* Graph::add_call(Value* callee, Values arguments) {
  Value* value = add(ValueKind::kCall);
  value->call = std::make_unique<Call>(Call{callee, add_tuple(std::move(arguments))});
  return value;
}

Value* Graph::add_instance(Value* type, Value* state) {
  Value* value = add_call(type, {});
  value->call->is_new = true;
  if (state != nullptr) value->call->states.push_back(state);
  return value;
}

Value* decode_integer(Graph& graph, std::string_view bytes) {
  const char sign = is_negative(bytes) ? '\xff' : '\0';
  while (bytes.size() > 1 && bytes.back() == sign &&
         is_negative(bytes.substr(0, bytes.size() - 1)) == (sign != 0)) {
    bytes.remove_suffix(1);
  }
  if (bytes.size() > sizeof(int64_t)) return graph.add(ValueKind::kBigInt, 0, std::string(bytes));
  int64_t number = sign != 0 ? -1 : 0;
  std::ranges::copy(bytes, reinterpret_cast<char*>(&number));
  return graph.add_integer(number);
}

Value* parse_digits(Graph& graph, std::string_view digits, int base) {
  const bool negative = digits.starts_with('-');
  digits.remove_prefix(negative ? 1 : 0);
  if (base == 16 && digits.starts_with("0x")) digits.remove_prefix(2);
  if (digits.empty()) return nullptr;
  std::string bytes(digits.size() / 2 + 2, '\0');
  for (size_t i = 0; i < digits.size(); ++i) {
    unsigned digit = 0;
    if (std::from_chars(&digits[i], &digits[i] + 1, digit, base).ec != std::errc()) return nullptr;
    if (base == 16) {
      const size_t nibble_index = digits.size() - 1 - i;
      bytes[nibble_index / 2] =
          static_cast<char>(bytes[nibble_index / 2] | digit << (nibble_index % 2 * 4));
      continue;
    }
    for (char& byte : bytes) {
      digit += static_cast<uint8_t>(byte) * base;
      byte = static_cast<char>(digit);
      digit >>= 8;
    }
  }
  if (negative) negate(bytes);
  return decode_integer(graph, bytes);
}

std::string format_hex(const Value& value) {
  std::string bytes = value.text;
  if (is_negative(bytes)) negate(bytes);
  std::string digits;
  for (auto byte = bytes.rbegin(); byte != bytes.rend(); ++byte) {
    fmt::format_to(std::back_inserter(digits), "{:02x}", static_cast<uint8_t>(*byte));
  }
  return (is_negative(value.text) ? "-0x" : "0x") + digits.substr(digits.find_first_not_of('0'));
}

}  // namespace ckpt::pickle
