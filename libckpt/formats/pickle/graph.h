// The object graph of a pickle. Nothing is executed: calls and class names are stored as data.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "formats/utf8.h"

namespace ckpt::pickle {

enum class ValueKind : uint8_t {
  kNone,
  kBool,        ///< `number`.
  kInt,         ///< `number`.
  kBigInt,      ///< `text`, in little-endian two's complement. Wider than 64 bits.
  kFloat,       ///< `number` holds a double's bits.
  kString,      ///< `text`, in UTF-8. `number` is 1 for Python 2's `str`, which may be raw data.
  kBytes,       ///< `text`. `number` is as for kString.
  kByteArray,   ///< `text`.
  kList,        ///< `items`.
  kTuple,       ///< `items`.
  kSet,         ///< `items`.
  kFrozenSet,   ///< `items`.
  kDict,        ///< `items` are key, value, key, value.
  kGlobal,      ///< `text` is "module.name"; `number` is the module name's length.
  kCall,        ///< `call`.
  kPersistent,  ///< `items[0]` is the persistent id, which the file format interprets.
};

struct Value;
using Values = std::vector<Value*>;

/// How an object is constructed, in the terms of `__reduce__`.
struct Call {
  Value* callee = nullptr;
  Value* arguments = nullptr;  ///< A tuple.
  bool is_new = false;         ///< `callee.__new__(callee, ...)` instead of `callee(...)`.
  Value* keywords = nullptr;   ///< Only with `is_new`.
  Values appended{};
  Values entries{};  ///< Key, value, key, value.
  Values states{};   ///< One per BUILD opcode; rarely more than one.
};

/// Values may be shared, and may form cycles.
struct Value {
  ValueKind kind = ValueKind::kNone;
  int64_t number = 0;
  std::string text{};
  Values items{};
  std::unique_ptr<Call> call{};

  [[nodiscard]] bool is_string(std::string_view other) const {
    return kind == ValueKind::kString && text == other;
  }
  [[nodiscard]] bool is_sequence() const {
    return kind == ValueKind::kTuple || kind == ValueKind::kList;
  }

  /// The name of the called class or function. Empty unless this value is a call of a global.
  [[nodiscard]] std::string_view callee() const {
    return call && call->callee->kind == ValueKind::kGlobal ? call->callee->text
                                                            : std::string_view();
  }

  /// A dict's value for a string key, or an object's attribute. Null if there is none.
  [[nodiscard]] const Value* find(std::string_view key) const;
};

/// An arena that owns values. Their addresses are stable.
class Graph {
 public:
  Value* add(ValueKind kind, int64_t number = 0, std::string text = {});
  Value* add(ValueKind kind, Values items);

  Value* add_none() { return add(ValueKind::kNone); }
  Value* add_boolean(bool value) { return add(ValueKind::kBool, value); }
  Value* add_integer(int64_t value) { return add(ValueKind::kInt, value); }
  Value* add_string(std::string_view text) { return add(ValueKind::kString, 0, std::string(text)); }
  Value* add_tuple(Values items) { return add(ValueKind::kTuple, std::move(items)); }
  /// Adds a tuple of `values`.
  Value* add_integers(const std::vector<int64_t>& values);
  Value* add_global(std::string_view module, std::string_view name);
  Value* add_call(Value* callee, Values arguments);

  /// Adds an instance of `type`, constructed without arguments. `state` may be null.
  Value* add_instance(Value* type, Value* state);

  [[nodiscard]] size_t size() const { return values_.size(); }
  Value& operator[](size_t index) { return values_[index]; }

 private:
  std::deque<Value> values_;
};

/// Adds an integer of any size from little-endian two's complement: a kInt if it fits 64 bits.
Value* decode_integer(Graph& graph, std::string_view bytes);

/// Adds an integer from digits in base 10 or 16, after an optional '-'. Null for invalid digits.
Value* parse_digits(Graph& graph, std::string_view digits, int base);

/// Formats a kBigInt like Python's hex().
std::string format_hex(const Value& value);

/// Whether `text` is UTF-8, in which lone surrogates are allowed.
inline bool is_utf8(std::string_view text) {
  return ckpt::is_utf8(text, /*allows_surrogates=*/true);
}

}  // namespace ckpt::pickle
