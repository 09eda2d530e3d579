// Decoder's traversal and Python containers. Tensors and records are in decode_records.cc.
#include "formats/torch/decoder.h"

#include <algorithm>
#include <set>

#include "formats/pickle/reader.h"
#include "state/names.h"

namespace ckpt::torch_format {
namespace {

constexpr size_t kMaxInlineBytes = 1 << 20;

// As in Python, a repeated key keeps its first position and gets its last value.
void merge_repeated_keys(Node& dict) {
  std::vector<Node>& items = dict.children;
  const auto before = [&](size_t a, size_t b) { return items[a] < items[b]; };
  std::set<size_t, decltype(before)> first_indices(before);
  size_t output_index = 0;
  for (size_t i = 0; i < items.size(); i += 2) {
    if (output_index != i) items[output_index] = std::move(items[i]);
    const auto [iterator, is_new] = first_indices.insert(output_index);
    if (*iterator != i) items[*iterator + 1] = std::move(items[i + 1]);
    if (is_new) output_index += 2;
  }
  items.resize(output_index);
}

bool has_string_keys(const Value& dict) {
  for (size_t i = 0; i < dict.items.size(); i += 2) {
    if (dict.items[i]->kind != ValueKind::kString) return false;
  }
  return dict.kind == ValueKind::kDict;
}

std::optional<std::string> get_factory_name(const Values& arguments) {
  if (arguments.empty() || arguments[0]->kind == ValueKind::kNone) return "None";
  for (const char* name :
       {"bool", "int", "float", "str", "bytes", "list", "tuple", "dict", "set"}) {
    if (arguments[0]->text == std::string("builtins.") + name) return name;
  }
  return std::nullopt;
}

bool is_attribute_dict(std::string_view type) {
  return type.ends_with(".AttributeDict") &&
         (type.starts_with("lightning.") || type.starts_with("lightning_fabric.") ||
          type.starts_with("pytorch_lightning."));
}

}  // namespace

Value* read_pickle(std::string bytes, Graph& graph, AllocationLimit& allocation_limit) {
  allocation_limit.add_allowance(bytes.size());
  pickle::Input input(std::move(bytes));
  Value* root = pickle::read(input, graph);
  normalize_legacy_objects(graph);
  return root;
}

Node Decoder::decode(const Value& value, const std::string& name) {
  root_name_ = name;
  return decode_value(value);
}

Node Decoder::add_tensor(const PickledTensor& tensor, const std::string& name) {
  root_name_ = name;
  return add_storage_view(tensor);
}

std::string Decoder::get_current_name() {
  std::string result = root_name_;
  for (const Node* parent : path_) {
    const size_t count = parent->children.size();
    if (parent->kind != Kind::kDict) result = join(result, std::to_string(count));
    if (parent->kind == Kind::kDict && count % 2 == 1) {
      result = join(result, format_key_name(parent->children.back()));
    }
    allocation_limit_.charge(result.size() / 4);
  }
  return result;
}

Node Decoder::decode_value(const Value& value) {
  allocation_limit_.charge(sizeof(Node) + value.text.size());
  switch (value.kind) {
    case ValueKind::kNone:
      return {};
    case ValueKind::kBool:
      return {Kind::kBool, value.number};
    case ValueKind::kInt:
      return Node::integer(value.number);
    case ValueKind::kFloat:
      return {Kind::kFloat, value.number};
    case ValueKind::kString:
      return Node::string(value.text);
    case ValueKind::kBigInt:
      return make_record_node("int", {Node::string(pickle::format_hex(value))});
    default:
      break;
  }
  // A tensor may be an item of the innermost of kMaxDepth containers.
  if (depth_++ > kMaxDepth) throw_depth_limit();
  OptionalNode node = decode_extractable(value);
  // A container that contains itself cannot be a tree, so it becomes an opaque pickle.
  if (!node && ancestors_.insert(&value).second) {
    node = decode_container(value);
    ancestors_.erase(&value);
  }
  if (!node) node = decode_opaque(value);
  --depth_;
  return std::move(*node);
}

Decoder::OptionalNode Decoder::decode_container(const Value& value) {
  if (const auto iterator = in_memory_.find(&value); iterator != in_memory_.end())
    return iterator->second;
  if (std::optional<std::string> bytes = as_bytes(value, allocation_limit_)) {
    const int64_t size = std::ssize(*bytes);
    if (bytes->size() <= kMaxInlineBytes) return Node{Kind::kBytes, 0, std::move(*bytes)};
    return add_in_memory_tensor(value, *find_dtype("uint8"), {size}, std::move(*bytes), {},
                                "bytes");
  }
  switch (value.kind) {
    case ValueKind::kList:
      return decode_list("", Kind::kList, value.items);
    case ValueKind::kTuple:
      return decode_list("tuple", Kind::kList, value.items);
    case ValueKind::kSet:
      return decode_list("set", Kind::kRecord, value.items);
    case ValueKind::kFrozenSet:
      return decode_list("frozenset", Kind::kRecord, value.items);
    case ValueKind::kDict:
      return decode_dict("", value.items);
    default:
      return value.call ? decode_call(value) : std::nullopt;
  }
}

Decoder::OptionalNode Decoder::decode_call(const Value& value) {
  const std::string_view type = value.callee();
  const pickle::Call& call = *value.call;
  const Values& arguments = get_arguments(value);
  const Value* state = call.states.empty() ? nullptr : call.states.back();
  if (type == "collections.OrderedDict") return decode_ordered_dict(value);
  if (type == "argparse.Namespace" || type == "types.SimpleNamespace") {
    if (!arguments.empty() || (state != nullptr && !has_string_keys(*state))) return std::nullopt;
    return decode_dict(type.substr(type.find('.') + 1), state != nullptr ? state->items : Values());
  }
  if (state != nullptr) return std::nullopt;
  if (type == "collections.deque") return decode_deque(value);
  if (is_attribute_dict(type) && arguments.empty()) {
    return decode_dict(fmt::format("AttributeDict:{}", type.substr(0, type.rfind('.'))),
                       call.entries);
  }
  if (const auto factory =
          type == "collections.defaultdict" ? get_factory_name(arguments) : std::nullopt) {
    return decode_dict("defaultdict:" + *factory, call.entries);
  }
  if (arguments.empty()) return std::nullopt;
  const Value& first = *arguments[0];
  if (type == "collections.Counter" && first.kind == ValueKind::kDict) {
    return decode_dict("Counter", first.items);
  }
  if ((type == "builtins.set" || type == "builtins.frozenset") && first.is_sequence()) {
    return decode_list(type.substr(type.find('.') + 1), Kind::kRecord, first.items);
  }
  // LibTorch wraps lists and dicts in calls that only record their static type.
  if (type.starts_with("torch.jit._pickle.")) return decode_value(first);
  return std::nullopt;
}

Decoder::OptionalNode Decoder::decode_list(std::string_view type, Kind kind, const Values& items) {
  Node node{kind, 0, std::string(type)};
  allocation_limit_.charge(items.size() * sizeof(Node) / 4);
  node.children.reserve(items.size());
  path_.push_back(&node);
  for (const Value* item : items) node.children.push_back(decode_value(*item));
  path_.pop_back();
  if (type == "set" || type == "frozenset") std::sort(node.children.begin(), node.children.end());
  return node;
}

Decoder::OptionalNode Decoder::decode_dict(std::string_view type, const Values& entries) {
  Node node = Node::dict(type);
  path_.push_back(&node);
  bool plain_keys = true;
  for (size_t i = 0; i < entries.size() && plain_keys; i += 2) {
    node.children.push_back(decode_value(*entries[i]));
    plain_keys = is_plain(node.children.back());
    if (plain_keys) node.children.push_back(decode_value(*entries[i + 1]));
  }
  path_.pop_back();
  if (!plain_keys) return std::nullopt;
  merge_repeated_keys(node);
  return node;
}

Decoder::OptionalNode Decoder::decode_ordered_dict(const Value& value) {
  const pickle::Call& call = *value.call;
  const Value* metadata = nullptr;
  if (!call.states.empty()) {
    const Value& state = *call.states.back();
    metadata = state.items.size() == 2 ? state.find("_metadata") : nullptr;
    if (metadata == nullptr && !state.items.empty()) return std::nullopt;
  }
  Values entries;
  if (const Values& arguments = get_arguments(value); !arguments.empty()) {  // Python 2's encoding.
    for (const Value* pair : arguments[0]->items) {
      if (!pair->is_sequence() || pair->items.size() != 2) return std::nullopt;
      entries.insert(entries.end(), pair->items.begin(), pair->items.end());
    }
  }
  entries.insert(entries.end(), call.entries.begin(), call.entries.end());
  OptionalNode node = decode_dict("OrderedDict", entries);
  if (!node || metadata == nullptr) return node;
  node->add(Node::attribute("_metadata"), decode_value(*metadata));
  return is_plain(node->children.back()) ? std::move(node) : std::nullopt;
}

Decoder::OptionalNode Decoder::decode_deque(const Value& value) {
  const Values& arguments = get_arguments(value);
  Values items = arguments.empty() ? Values() : arguments[0]->items;
  items.insert(items.end(), value.call->appended.begin(), value.call->appended.end());
  const bool bounded = arguments.size() > 1 && arguments[1]->kind == ValueKind::kInt;
  return decode_list("deque:" + (bounded ? std::to_string(arguments[1]->number) : "None"),
                     Kind::kList, items);
}

}  // namespace ckpt::torch_format
