// Encoder's functions for Python values and opaque objects. Tensors and NumPy values are in
// encode_arrays.cc.
#include "formats/torch/encoder.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "base/strings.h"
#include "formats/nodes.h"
#include "formats/pickle/reader.h"
#include "state/names.h"

namespace ckpt::torch_format {
namespace {

struct ClassName {
  std::string_view tag;
  std::string_view module;
  std::string_view name;
};

// The records that are constructed by calling a class with their children as arguments.
constexpr std::array kConstructedRecords = {
    ClassName{"complex", "builtins", "complex"},
    ClassName{"bytearray", "builtins", "bytearray"},
    ClassName{"range", "builtins", "range"},
    ClassName{"slice", "builtins", "slice"},
    ClassName{"path", "pathlib", "PosixPath"},
    ClassName{"posix_path", "pathlib", "PurePosixPath"},
    ClassName{"windows_path", "pathlib", "PureWindowsPath"},
    ClassName{"torch.device", "torch", "device"},
};

bool is_safe_global(const Value& global) {
  constexpr std::array kSafe = {"collections.OrderedDict",
                                "collections.Counter",
                                "builtins.set",
                                "builtins.complex",
                                "builtins.bytearray",
                                "_codecs.encode",
                                "torch.serialization._get_layout",
                                "torch._tensor._rebuild_from_type_v2",
                                "torch.nn.parameter.Parameter",
                                "torch.storage.UntypedStorage"};
  const std::string_view name = global.text;
  return std::ranges::contains(kSafe, name) || name.substr(0, global.number) == "torch" ||
         name.starts_with("torch._utils._rebuild_");
}

std::pair<std::string_view, std::string_view> split_type(std::string_view text) {
  const size_t colon = std::min(text.find(':'), text.size());
  return {text.substr(0, colon), text.substr(std::min(colon + 1, text.size()))};
}

[[noreturn]] void throw_unknown_type(const Node& node, const std::string& name) {
  throw_unwritable(name, fmt::format("is of the unknown type {}", quote_string(node.text)));
}

}  // namespace

void throw_unwritable(const std::string& name, std::string_view reason) {
  throw_error(ErrorCode::kInvalid,
              "cannot write {} in a PyTorch format: it {}. Use libckpt's native format, or {}.",
              format_entry_name(name), reason, get_exclude_hint());
}

Value* Encoder::intern_global(std::string_view module, std::string_view name) {
  Value*& cached = globals_[fmt::format("{} {}", module, name)];
  return cached != nullptr ? cached : cached = graph_.add_global(module, name);
}

Value* Encoder::intern_string(const std::string& text) {
  constexpr size_t kMaxShared = 32;
  if (text.size() > kMaxShared) return graph_.add_string(text);
  Value*& cached = strings_[text];
  return cached != nullptr ? cached : cached = graph_.add_string(text);
}

bool Encoder::is_weights_only_safe() {
  for (size_t i = 0; i < graph_.size(); ++i) {
    const Value& value = graph_[i];
    if (value.kind == ValueKind::kFrozenSet) return false;
    if (value.kind == ValueKind::kGlobal && !is_safe_global(value)) return false;
  }
  return true;
}

std::string Encoder::write(const Value& root) {
  try {
    return pickle::write(root, dialect_, pickle::kMaxBytes, [&](const Value& value) {
      const auto iterator =
          value.kind == ValueKind::kPersistent ? substitutions_.find(&value) : substitutions_.end();
      return iterator != substitutions_.end() ? iterator->second : nullptr;
    });
  } catch (const pickle::ParseError& error) {
    throw_unwritable("", error.what());
  }
}

Value* Encoder::encode(const Node& node, const std::string& name) {
  switch (node.kind) {
    case Kind::kBool:
      return graph_.add_boolean(node.number != 0);
    case Kind::kInt:
      return graph_.add_integer(node.number);
    case Kind::kFloat:
      return graph_.add(ValueKind::kFloat, node.number);
    case Kind::kString:
      if (!pickle::is_utf8(node.text)) throw_unwritable(name, "has text that is not UTF-8");
      return intern_string(node.text);
    case Kind::kBytes:
      return graph_.add(ValueKind::kBytes, 0, node.text);
    case Kind::kTensor:
      return encode_tensor(node, name);
    case Kind::kList:
      return encode_list(node, name);
    case Kind::kDict:
      return encode_dict(node, name);
    case Kind::kRecord:
      return encode_record(node, name);
    default:
      return graph_.add_none();
  }
}

Values Encoder::encode_children(const Node& node, const std::string& name) {
  Values values;
  values.reserve(node.children.size());
  for (size_t i = 0; i < node.children.size(); ++i) {
    const Node& child = node.children[i];
    const bool is_dict = node.kind == Kind::kDict;
    if (is_dict && node.children[i & ~size_t{1}].kind == Kind::kAttribute) continue;
    const bool needs_name = child.kind >= Kind::kString && (!is_dict || i % 2 == 1);
    values.push_back(encode(child, !needs_name
                                       ? name
                                       : join(name, is_dict ? format_key_name(node.children[i - 1])
                                                            : std::to_string(i))));
  }
  return values;
}

Value* Encoder::encode_list(const Node& node, const std::string& name) {
  const auto [type, detail] = split_type(node.text);
  Value* items = graph_.add(type == "tuple" ? ValueKind::kTuple : ValueKind::kList,
                            encode_children(node, name));
  if (type.empty() || type == "tuple") return items;
  if (type != "deque") throw_unknown_type(node, name);
  Value* max_length = pickle::parse_digits(graph_, detail.substr(0, 20), 10);
  return graph_.add_call(intern_global("collections", "deque"),
                         {items, max_length != nullptr ? max_length : graph_.add_none()});
}

Value* Encoder::encode_dict(const Node& node, const std::string& name) {
  const auto [type, detail] = split_type(node.text);
  Value* entries = graph_.add(ValueKind::kDict, encode_children(node, name));
  if (type.empty()) return entries;
  if (type == "Counter") return graph_.add_call(intern_global("collections", type), {entries});
  if (type == "Namespace") return graph_.add_instance(intern_global("argparse", type), entries);
  if (type == "SimpleNamespace") return graph_.add_instance(intern_global("types", type), entries);
  Value* value = nullptr;
  if (type == "OrderedDict") {
    value = graph_.add_call(intern_global("collections", type), {});
    if (const Node* metadata = node.find(Node::attribute("_metadata"))) {
      value->call->states = {
          graph_.add(ValueKind::kDict, {intern_string("_metadata"), encode(*metadata, name)})};
    }
  } else if (type == "defaultdict") {
    value =
        graph_.add_call(intern_global("collections", type),
                        {detail == "None" ? graph_.add_none() : intern_global("builtins", detail)});
  } else if (type == "AttributeDict") {
    value = graph_.add_instance(intern_global(detail, type), nullptr);
  } else {
    throw_unknown_type(node, name);
  }
  value->call->entries = std::move(entries->items);
  return value;
}

Value* Encoder::encode_record(const Node& node, const std::string& name) {
  const std::string& type = node.text;
  if (is_pickled(node)) return encode_object(node, name);
  if (Value* value = type.starts_with("numpy.") ? encode_numpy_record(node, name) : nullptr)
    return value;
  const std::string_view text =
      node.children.size() == 1 ? node.children[0].text : std::string_view();
  if (Value* value = type == "int" ? pickle::parse_digits(graph_, text, 16) : nullptr) {
    return value;
  }
  if (type == "torch.dtype") return intern_global("torch", text);
  Values parts = encode_children(node, name);
  if (type == "set") return graph_.add(ValueKind::kSet, std::move(parts));
  if (type == "frozenset") return graph_.add(ValueKind::kFrozenSet, std::move(parts));
  if (type == "torch.Size")
    return graph_.add_call(intern_global("torch", "Size"), {graph_.add_tuple(parts)});
  const auto* iterator = std::ranges::find(kConstructedRecords, type, &ClassName::tag);
  if (iterator == kConstructedRecords.end()) throw_unknown_type(node, name);
  return graph_.add_call(intern_global(iterator->module, iterator->name), std::move(parts));
}

// Inlines the object's pickle into the file's, and substitutes the extracted values for their
// persistent ids.
Value* Encoder::encode_object(const Node& node, const std::string& name) {
  const Node& members = node.children[2];
  exact_ = exact_ && members.kind == Kind::kDict;  // Decoding would produce a dict.
  std::map<Node, const Node*> by_key;
  for (const Child& child : list_named_children(members, {}))
    by_key[child.subscript()] = child.value;

  const size_t first = graph_.size();
  Value* root = nullptr;
  try {
    pickle::Input input(node.children[1].text);
    root = pickle::read(input, graph_);
  } catch (const pickle::ParseError& error) {
    throw_unwritable(name, error.what());
  }
  std::map<const Node*, Value*> encoded_members;
  ++object_depth_;
  for (size_t i = first, end = graph_.size(); i < end; ++i) {
    if (graph_[i].kind != ValueKind::kPersistent) continue;
    const Values& id = graph_[i].items[0]->items;
    const auto iterator = id.size() != 2 ? by_key.end()
                          : id[1]->kind == ValueKind::kInt
                              ? by_key.find(Node::integer(id[1]->number))
                              : by_key.find(Node::string(id[1]->text));
    if (iterator == by_key.end()) throw_unwritable(name, "refers to a value that is missing");
    const Node& member = *iterator->second;
    const std::string member_name = join(name, format_key_name(iterator->first));
    Value*& value = encoded_members[&member];
    if (value == nullptr && id[0]->is_string("value")) value = encode(member, member_name);
    if (value == nullptr) {
      const bool typed = member.children.size() == 2 && member.children[1].children.size() == 1;
      const Node& bytes = typed ? member.children[0] : member;
      const auto type = typed ? find_dtype(member.children[1].children[0].text) : std::nullopt;
      if (bytes.kind != Kind::kTensor) throw_unwritable(name, "refers to a value that is missing");
      value = encode_storage(bytes.number, source_.tensor(bytes.number), type ? &*type : nullptr,
                             member_name);
    }
    substitutions_[&graph_[i]] = value;
  }
  --object_depth_;
  return root;
}

}  // namespace ckpt::torch_format
