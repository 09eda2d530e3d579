#include "formats/pickle/writer.h"

#include <algorithm>
#include <bit>
#include <unordered_map>

#include "formats/pickle/limits.h"
#include "formats/pickle/opcodes.h"
#include "formats/pickle/parse_error.h"

namespace ckpt::pickle {
namespace {

void append_number(std::string& output, uint64_t value, size_t width) {
  output.append(reinterpret_cast<const char*>(&value), width);
}

class Pickler {
 public:
  Pickler(Dialect dialect, int64_t max_bytes, const Substitute& substitute)
      : dialect_(dialect), max_bytes_(max_bytes), substitute_(substitute) {}

  std::string serialize(const Value& root) {
    write_opcode(kProto, dialect_ == Dialect::kProtocol4 ? 4 : 2, 1);
    write(root);
    write_opcode(kStop);
    return std::move(output_);
  }

 private:
  void write_opcode(char opcode, uint64_t argument = 0, size_t width = 0) {
    output_ += opcode;
    append_number(output_, argument, width);
  }

  void write_length_prefixed(char short_opcode, char long_opcode, std::string_view bytes) {
    const bool is_short = bytes.size() < 256;
    write_opcode(is_short ? short_opcode : long_opcode, bytes.size(), is_short ? 1 : 4);
    output_ += bytes;
  }

  void write(const Value& value) {
    if (++depth_ > kMaxNesting) {
      throw_parse_error(ErrorCode::kInvalid,
                        "has an object that nests more than {} levels, which is the limit",
                        kMaxNesting);
    }
    if (!write_scalar(value) && !write_memo_reference(value)) {
      const Value* replacement = substitute_ ? substitute_(value) : nullptr;
      if (replacement != nullptr) {
        write(*replacement);
        memoize(value);
      } else {
        write_new(value);
      }
    }
    if (std::ssize(output_) >= max_bytes_) {
      throw_parse_error(ErrorCode::kInvalid, "has values whose pickle exceeds the limit of {} MiB",
                        max_bytes_ >> 20);
    }
    --depth_;
  }

  bool write_scalar(const Value& value) {
    const int64_t number = value.number;
    if (value.kind == ValueKind::kNone) {
      write_opcode(kNone);
    } else if (value.kind == ValueKind::kBool) {
      write_opcode(number != 0 ? kNewTrue : kNewFalse);
    } else if (value.kind == ValueKind::kFloat) {
      write_opcode(kBinFloat, std::byteswap(number), 8);
    } else if (value.kind == ValueKind::kTuple && value.items.empty()) {
      write_opcode(kEmptyTuple);
    } else if (value.kind != ValueKind::kInt) {
      return false;
    } else if (number >= 0 && number <= 0xffff) {
      write_opcode(number < 256 ? kBinInt1 : kBinInt2, number, number < 256 ? 1 : 2);
    } else if (number == static_cast<int32_t>(number)) {
      write_opcode(kBinInt, number, 4);
    } else {
      write_opcode(kLong1, 8, 1);
      append_number(output_, number, 8);
    }
    return true;
  }

  void write_new(const Value& value) {
    switch (value.kind) {
      case ValueKind::kList:
        write_opcode(kEmptyList);
        memoize(value);
        return write_items(value.items, kAppends);
      case ValueKind::kDict:
        write_opcode(kEmptyDict);
        memoize(value);
        return write_items(value.items, kSetItems);
      case ValueKind::kSet:
      case ValueKind::kFrozenSet:
        return write_set(value);
      case ValueKind::kTuple:
        return write_tuple(value);
      case ValueKind::kCall:
        return write_call(value);
      case ValueKind::kPersistent:
        write(*value.items[0]);
        write_opcode(kBinPersId);
        break;
      case ValueKind::kGlobal:
        write_global(std::string_view(value.text).substr(0, value.number),
                     std::string_view(value.text).substr(value.number + 1));
        break;
      case ValueKind::kBigInt:
        write_length_prefixed(kLong1, kLong4, value.text);
        break;
      case ValueKind::kString:
        output_ += encode_string(value.text);
        break;
      case ValueKind::kByteArray:
        write_global("builtins", "bytearray");
        write_bytes(value.text);
        output_ += {kTuple1, kReduce};
        break;
      default:
        write_bytes(value.text);
    }
    memoize(value);
  }

  void write_global(std::string_view module, std::string_view name) {
    const bool is_line_safe =
        module.find('\n') == SIZE_MAX && name.find_first_of(".\n") == SIZE_MAX;
    if (is_line_safe) {
      output_ += fmt::format("c{}\n{}\n", module, name);
      return;
    }
    // Python resolves nested class names only in protocol 4 and later.
    if (dialect_ != Dialect::kProtocol4) write_opcode(kProto, 4, 1);
    output_ += encode_string(module) + encode_string(name);
    write_opcode(kStackGlobal);
  }

  void write_bytes(std::string_view bytes) {
    if (dialect_ == Dialect::kProtocol4)
      return write_length_prefixed(kShortBinBytes, kBinBytes, bytes);
    std::string text;
    text.reserve(bytes.size() * 3 / 2);
    for (const char byte : bytes) append_utf8(text, static_cast<uint8_t>(byte));
    write_global("_codecs", "encode");
    output_ += encode_string(text);
    output_ += encode_string("latin1");
    output_ += {kTuple2, kReduce};
  }

  void write_items(const Values& items, char opcode) {
    if (items.empty()) return;
    write_opcode(kMark);
    for (const Value* item : items) write(*item);
    write_opcode(opcode);
  }

  void write_set(const Value& value) {
    if (value.kind == ValueKind::kSet && dialect_ == Dialect::kProtocol4) {
      write_opcode(kEmptySet);
      memoize(value);
      return write_items(value.items, kAddItems);
    }
    if (dialect_ == Dialect::kProtocol4) {
      write_opcode(kMark);
      for (const Value* item : value.items) write(*item);
      write_opcode(kFrozenSet);
    } else {
      write_global("builtins", value.kind == ValueKind::kSet ? "set" : "frozenset");
      write_opcode(kEmptyList);
      write_items(value.items, kAppends);
      output_ += {kTuple1, kReduce};
    }
    memoize_constructed(value);
  }

  void write_tuple(const Value& value) {
    const size_t count = value.items.size();
    if (count > 3) write_opcode(kMark);
    for (const Value* item : value.items) write(*item);
    write_opcode(count > 3 ? static_cast<char>(kTuple) : static_cast<char>(kTuple1 + count - 1));
    memoize_constructed(value);
  }

  void write_call(const Value& value) {
    const Call& call = *value.call;
    write(*call.callee);
    write(*call.arguments);
    if (call.keywords != nullptr) write(*call.keywords);
    write_opcode(!call.is_new ? kReduce : call.keywords != nullptr ? kNewObjEx : kNewObj);
    // LibTorch constructs an object at BUILD, so it can be memoized only after that.
    if (dialect_ != Dialect::kScript && !memoize_constructed(value)) return;
    write_items(call.appended, kAppends);
    write_items(call.entries, kSetItems);
    for (const Value* state : call.states) {
      write(*state);
      write_opcode(kBuild);
    }
    if (dialect_ == Dialect::kScript) memoize(value);
  }

  // Memoizes a value that was constructed from its items. If an item refers back to `value`, it is
  // in the memo already, and the memoized object replaces the copy on the stack. Returns whether
  // `value` was new.
  bool memoize_constructed(const Value& value) {
    if (!memo_.contains(&value)) {
      memoize(value);
      return true;
    }
    write_opcode(kPop);
    return !write_memo_reference(value);
  }

  void memoize(const Value& value) {
    const uint32_t index = memo_[&value] = next_index_++;
    write_opcode(index < 256 ? kBinPut : kLongBinPut, index, index < 256 ? 1 : 4);
  }

  bool write_memo_reference(const Value& value) {
    const auto iterator = memo_.find(&value);
    if (iterator == memo_.end()) return false;
    const uint32_t index = iterator->second;
    write_opcode(index < 256 ? kBinGet : kLongBinGet, index, index < 256 ? 1 : 4);
    return true;
  }

  Dialect dialect_;
  int64_t max_bytes_;
  const Substitute& substitute_;
  std::string output_;
  std::unordered_map<const Value*, uint32_t> memo_;
  uint32_t next_index_ = 0;
  int depth_ = 0;
};

}  // namespace

std::string write(const Value& root, Dialect dialect, int64_t max_bytes,
                  const Substitute& substitute) {
  std::string bytes = Pickler(dialect, std::min(max_bytes, kMaxBytes), substitute).serialize(root);
  // No opcode that Pickler writes counts as more than one value or reference.
  if (std::ssize(bytes) > kMaxValues) {
    Input input(bytes);
    check_opcode_counts(input);
  }
  return bytes;
}

std::string encode_string(std::string_view text) {
  std::string output(1, kBinUnicode);
  append_number(output, text.size(), 4);
  return output.append(text);
}

}  // namespace ckpt::pickle
