#include "formats/pickle/reader.h"

#include <bit>
#include <map>

#include "ckpt/state/node.h"
#include "formats/limits.h"
#include "formats/pickle/limits.h"
#include "formats/pickle/opcodes.h"
#include "formats/pickle/text_arguments.h"

namespace ckpt::pickle {
namespace {

constexpr uint64_t kMaxProtocol = 5;

class Unpickler {
 public:
  Unpickler(Input& input, Graph& graph, Trace* trace)
      : input_(input), graph_(graph), trace_(trace) {}

  Value* read_pickle() {
    while (true) {
      opcode_offset_ = input_.position();
      const char opcode = input_.read(1)[0];
      if (opcode == kStop) return pop();
      if (Value* value = execute_opcode(opcode)) push(value);
    }
  }

 private:
  // Executes `opcode`. Returns the value to push, or null.
  Value* execute_opcode(char opcode) {
    switch (opcode) {
        // clang-format off
      case kNone: return graph_.add_none();
      case kNewTrue: return graph_.add_boolean(true);
      case kNewFalse: return graph_.add_boolean(false);
      case kInt: case kLong: return parse_integer(graph_, input_.read_line());
      case kBinInt: return graph_.add_integer(static_cast<int32_t>(input_.read_integer(4)));
      case kBinInt1: return graph_.add_integer(static_cast<int64_t>(input_.read_integer(1)));
      case kBinInt2: return graph_.add_integer(static_cast<int64_t>(input_.read_integer(2)));
      case kLong1: return decode_integer(graph_, read_length_prefixed(1));
      case kLong4: return decode_integer(graph_, read_length_prefixed(4));
      case kFloat: return parse_float(graph_, input_.read_line());
      case kBinFloat: return graph_.add(ValueKind::kFloat, static_cast<int64_t>(std::byteswap(input_.read_integer(8))));
      case kString: return make_python2_string(parse_string_literal(input_.read_line()));
      case kShortBinString: return make_python2_string(read_length_prefixed(1));
      case kBinString: return make_python2_string(read_length_prefixed(4));
      case kUnicode: return make_string(parse_unicode(input_.read_line()));
      case kShortBinUnicode: return make_string(read_length_prefixed(1));
      case kBinUnicode: return make_string(read_length_prefixed(4));
      case kBinUnicode8: return make_string(read_length_prefixed(8));
      case kShortBinBytes: return graph_.add(ValueKind::kBytes, 0, std::string(read_length_prefixed(1)));
      case kBinBytes: return graph_.add(ValueKind::kBytes, 0, std::string(read_length_prefixed(4)));
      case kBinBytes8: return graph_.add(ValueKind::kBytes, 0, std::string(read_length_prefixed(8)));
      case kByteArray8: return graph_.add(ValueKind::kByteArray, 0, std::string(read_length_prefixed(8)));
      case kEmptyList: return graph_.add(ValueKind::kList);
      case kEmptyTuple: return graph_.add(ValueKind::kTuple);
      case kEmptyDict: return graph_.add(ValueKind::kDict);
      case kEmptySet: return graph_.add(ValueKind::kSet);
      case kList: return graph_.add(ValueKind::kList, pop_many(pop_mark()));
      case kFrozenSet: return graph_.add(ValueKind::kFrozenSet, pop_many(pop_mark()));
      case kDict: return graph_.add(ValueKind::kDict, pop_pairs(pop_mark()));
      case kTuple: return pop_tuple(pop_mark());
      case kTuple1: case kTuple2: case kTuple3: return pop_tuple(opcode - kTuple1 + 1);
      case kDup: return top();
      case kGet: return get_memoized(parse_memo_index(input_.read_line()));
      case kBinGet: return get_memoized(input_.read_integer(1));
      case kLongBinGet: return get_memoized(input_.read_integer(4));
      case kGlobal: return read_global();
      case kStackGlobal: return pop_global();
      case kReduce: case kNewObj: case kNewObjEx: return pop_call(opcode);
      case kInst: case kObj: return read_old_style_instance(opcode);
      case kPersId: return graph_.add(ValueKind::kPersistent, {make_string(input_.read_line())});
      case kBinPersId: return graph_.add(ValueKind::kPersistent, {pop()});
      case kMark: marks_.push_back(stack_.size()); break;
      case kPop: pop_value_or_mark(); break;
      case kPopMark: pop_many(pop_mark()); break;
      case kPut: memoize(parse_memo_index(input_.read_line())); break;
      case kBinPut: memoize(input_.read_integer(1)); break;
      case kLongBinPut: memoize(input_.read_integer(4)); break;
      case kMemoize: memoize(memo_.size()); break;
      case kAppend: extend(ValueKind::kList, pop_many(1)); break;
      case kAppends: extend(ValueKind::kList, pop_many(pop_mark())); break;
      case kAddItems: extend(ValueKind::kSet, pop_many(pop_mark())); break;
      case kSetItem: extend(ValueKind::kDict, pop_pairs(2)); break;
      case kSetItems: extend(ValueKind::kDict, pop_pairs(pop_mark())); break;
      case kBuild: apply_state(); break;
      case kProto: check_protocol(input_.read_integer(1)); break;
      case kFrame: skip_frame(); break;
      case kReadonlyBuffer: break;
      // clang-format on
      case kExt1:
      case kExt2:
      case kExt4:
      case kNextBuffer:
        throw_parse_error(
            ErrorCode::kInvalid,
            "has a pickle that depends on extension codes or buffers outside the file");
      default:
        throw_malformed_file(
            fmt::format("unknown pickle opcode {:#04x}", static_cast<uint8_t>(opcode)));
    }
    return nullptr;
  }

  std::string_view read_length_prefixed(size_t width) {
    return input_.read(input_.read_integer(width));
  }

  [[nodiscard]] size_t get_frame_start() const { return marks_.empty() ? 0 : marks_.back(); }

  void push(Value* value) {
    stack_.push_back(value);
    if (trace_ == nullptr) return;
    positions_.resize(stack_.size());
    positions_.back() = opcode_offset_;
    if (value->kind == ValueKind::kString || value->kind == ValueKind::kInt) {
      trace_->steps.push_back({opcode_offset_, input_.position(), value});
    }
  }

  Value* top() {
    require(stack_.size() > get_frame_start(), "pickle stack underflow");
    return stack_.back();
  }

  Value* pop() {
    Value* value = top();
    stack_.pop_back();
    return value;
  }

  void pop_value_or_mark() {
    if (stack_.size() == get_frame_start()) {
      pop_mark();
    } else {
      pop();
    }
  }

  // Pops the latest mark and returns the number of values above it.
  size_t pop_mark() {
    require(!marks_.empty(), "missing pickle MARK");
    const size_t count = stack_.size() - get_frame_start();
    marks_.pop_back();
    return count;
  }

  Values pop_many(size_t count) {
    require(count <= stack_.size() - get_frame_start(), "pickle stack underflow");
    Values values(stack_.end() - static_cast<ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return values;
  }

  Values pop_pairs(size_t count) {
    require(count % 2 == 0, "a pickled key has no value");
    return pop_many(count);
  }

  Value* pop_tuple(size_t count) {
    Value* value = graph_.add_tuple(pop_many(count));
    if (trace_ != nullptr) {
      const auto first = positions_.begin() + std::ssize(stack_);
      trace_->item_positions[value].assign(first, first + static_cast<ptrdiff_t>(count));
    }
    return value;
  }

  Value* make_string(std::string_view text) {
    require(is_utf8(text), "a pickled string is not UTF-8");
    return graph_.add_string(text);
  }

  Value* make_python2_string(std::string_view text) {
    return graph_.add(is_utf8(text) ? ValueKind::kString : ValueKind::kBytes, 1, std::string(text));
  }

  uint64_t parse_memo_index(std::string_view line) {
    const Value* index = parse_integer(graph_, line);
    require(index->kind == ValueKind::kInt && index->number >= 0, "invalid pickle memo index");
    return index->number;
  }

  // Picklers use consecutive memo indices from 0 or 1. Other indices are legal, and go into a map
  // so that a large one cannot cause a large allocation.
  void memoize(uint64_t index) {
    if (index <= memo_.size() + 1) {
      memo_.resize(std::max(memo_.size(), index + 1));
      memo_[index] = top();
    } else {
      require(sparse_memo_.size() < kMaxValues / 8, "invalid pickle memo index");
      sparse_memo_[index] = top();
    }
  }

  Value* get_memoized(uint64_t index) {
    if (index < memo_.size() && memo_[index] != nullptr) return memo_[index];
    const auto iterator = sparse_memo_.find(index);
    require(iterator != sparse_memo_.end(), "invalid pickle memo index");
    return iterator->second;
  }

  Value* make_global(std::string_view module, std::string_view name) {
    constexpr size_t kMaxNameBytes = 4096;
    require(module.size() + name.size() < kMaxNameBytes && is_utf8(module) && is_utf8(name),
            "invalid pickled class name");
    if (module == "copy_reg") module = "copyreg";
    if (module == "__builtin__") {
      module = "builtins";
      name = name == "xrange" ? "range" : name == "unicode" ? "str" : name == "long" ? "int" : name;
    }
    return graph_.add_global(module, name);
  }

  Value* read_global() {
    const std::string module(input_.read_line());
    return make_global(module, input_.read_line());
  }

  Value* pop_global() {
    const Values parts = pop_many(2);
    require(parts[0]->kind == ValueKind::kString && parts[1]->kind == ValueKind::kString,
            "invalid pickled class name");
    // Globals are cached and their total size is bounded, because a pickle can reuse a long name
    // from the memo for two bytes.
    Value*& cached = globals_[{parts[0], parts[1]}];
    name_bytes_ += cached != nullptr ? 0 : parts[0]->text.size() + parts[1]->text.size();
    require(name_bytes_ <= 64 * input_.position(), "invalid pickled class name");
    return cached != nullptr ? cached : cached = make_global(parts[0]->text, parts[1]->text);
  }

  Value* pop_call(char opcode) {
    Value* keywords = opcode == kNewObjEx ? pop() : nullptr;
    const Values parts = pop_many(2);
    require(parts[1]->kind == ValueKind::kTuple, "pickled call arguments are not a tuple");
    Value* value = graph_.add(ValueKind::kCall);
    value->call = std::make_unique<Call>(Call{parts[0], parts[1], opcode != kReduce, keywords});
    return value;
  }

  Value* read_old_style_instance(char opcode) {
    Values arguments = pop_many(pop_mark());
    require(opcode == kInst || !arguments.empty(), "pickle stack underflow");
    Value* type = opcode == kInst ? read_global() : arguments[0];
    if (opcode == kObj) arguments.erase(arguments.begin());
    return arguments.empty() ? graph_.add_instance(type, nullptr)
                             : graph_.add_call(type, arguments);
  }

  void extend(ValueKind kind, const Values& values) {
    Value* target = top();
    require(target->kind == kind || (target->call && kind != ValueKind::kSet),
            "a pickle adds items to a non-container");
    Values& items = !target->call              ? target->items
                    : kind == ValueKind::kDict ? target->call->entries
                                               : target->call->appended;
    items.append_range(values);
  }

  void apply_state() {
    Value* state = pop();
    require(top()->kind == ValueKind::kCall, "a pickle sets the state of a non-object");
    top()->call->states.push_back(state);
  }

  void skip_frame() {
    input_.read_integer(8);
    if (trace_ != nullptr) trace_->steps.push_back({opcode_offset_, input_.position()});
  }

  static void check_protocol(uint64_t protocol) {
    if (protocol <= kMaxProtocol) return;
    throw_parse_error(ErrorCode::kVersion,
                      "has a pickle of protocol {}, and the newest supported protocol is {}",
                      protocol, kMaxProtocol);
  }

  Input& input_;
  Graph& graph_;
  Trace* trace_;
  size_t opcode_offset_ = 0;  // The offset of the current opcode.
  Values stack_;
  std::vector<size_t> positions_;  // While tracing, the opcode offset of each stack entry.
  std::vector<size_t> marks_;
  Values memo_;
  std::map<uint64_t, Value*> sparse_memo_;
  std::map<std::pair<Value*, Value*>, Value*> globals_;
  size_t name_bytes_ = 0;
};

}  // namespace

Value* read(Input& input, Graph& graph, Trace* trace) {
  // A value has a slot on the stack and one in its container, and is decoded into a Node.
  constexpr int64_t kSlotBytes = 2 * sizeof(Value*);
  constexpr int64_t kValueBytes = sizeof(Value) + kSlotBytes + sizeof(Node);
  const auto [value_count, reference_count] = check_opcode_counts(input, std::ssize(graph));
  if (const auto message = find_memory_shortage(
          value_count, value_count * kValueBytes + reference_count * kSlotBytes)) {
    throw ParseError(ErrorCode::kInvalid, *message,
                     "Read it in a process with more memory, and keep bulk data in tensors.");
  }
  return Unpickler(input, graph, trace).read_pickle();
}

}  // namespace ckpt::pickle
