#include "state/names.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <unordered_set>

#include "base/strings.h"

namespace ckpt {
namespace {

constexpr std::string_view kEmptyKey = "%";

std::string format_key_text(const Node& key) {
  switch (key.kind) {
    case Kind::kNone:
      return "None";
    case Kind::kBool:
      return key.number != 0 ? "True" : "False";
    case Kind::kInt:
      return std::to_string(key.number);
    case Kind::kFloat:
      return fmt::to_string(std::bit_cast<double>(key.number));
    case Kind::kString:
      return key.text;
    case Kind::kBytes:
      return escape_string(key.text);
    default:
      std::vector<std::string> items;
      items.reserve(key.children.size());
      for (const Node& child : key.children) items.push_back(format_key_text(child));
      return fmt::format("({})", fmt::join(items, ","));
  }
}

bool needs_escape(char c) { return c == '/' || c == '%'; }

// Keys of different types can have the same name, as 1 and "1" do. The string key keeps that name.
void make_names_unique(std::vector<Child>& children) {
  std::unordered_set<std::string> used_names;
  for (const Child& child : children) {
    if (child.key->kind == Kind::kString) used_names.insert(child.name);
  }
  for (Child& child : children) {
    while (child.key->kind != Kind::kString && !used_names.insert(child.name).second) {
      child.name += fmt::format("%#{}", static_cast<int>(child.key->kind));
    }
  }
}

}  // namespace

std::string format_key_name(const Node& key) {
  std::string text = format_key_text(key);
  if (text.empty()) return std::string(kEmptyKey);
  for (size_t index = 0; index < text.size(); ++index) {
    if (needs_escape(text[index])) text.replace(index, 1, text[index] == '/' ? "%2F" : "%25");
  }
  return text;
}

std::string to_dotted_name(std::string_view name) {
  std::string text;
  for (size_t index = 0; index < name.size(); ++index) {
    const std::string_view escape = name.substr(index, 3);
    if (escape == "%2F" || escape == "%25") {
      text += escape == "%2F" ? '/' : '%';
      index += 2;
    } else {
      text += name[index] == '/' ? '.' : name[index];
    }
  }
  return text;
}

Node to_integer_key(const Node& key) {
  int64_t number = 0;
  std::from_chars(key.text.data(), key.text.data() + key.text.size(), number);
  return key.kind == Kind::kString && key.text == std::to_string(number) ? Node::integer(number)
                                                                         : key;
}

std::string join(std::string_view parent, std::string_view level) {
  std::string name;
  name.reserve(parent.size() + 1 + level.size());
  return name.append(parent).append(parent.empty() ? "" : "/").append(level);
}

std::string format_child_name(std::string_view parent, const Node& key) {
  const bool is_verbatim = key.kind == Kind::kString && !key.text.empty() &&
                           std::ranges::none_of(key.text, needs_escape);
  return is_verbatim ? join(parent, key.text) : join(parent, format_key_name(key));
}

std::string format_entry_name(std::string_view name) {
  return name.empty() ? "the state" : quote_string(name);
}

const Node* get_named_members(const Node& node) {
  const bool is_pickle =
      node.kind == Kind::kRecord && node.text == tag::kPickle && node.children.size() == 3;
  return is_pickle && node.children[2].kind == Kind::kDict ? &node.children[2] : nullptr;
}

std::vector<Child> list_named_children(const Node& node, const std::string& name) {
  if (node.kind == Kind::kObject) return {{name, node.children.data()}};
  std::vector<Child> children;
  if (const Node* members = get_named_members(node)) {
    return {{join(name, "%class"), node.children.data()},
            {join(name, "%pickle"), &node.children[1], nullptr, 1},
            {name, members, nullptr, 2}};
  }
  if (node.kind != Kind::kDict) {
    for (size_t i = 0; i < node.children.size(); ++i) {
      children.push_back({join(name, std::to_string(i)), &node.children[i], nullptr, i});
    }
    return children;
  }
  bool only_strings = true;
  bool only_integers = true;
  children.reserve(node.children.size() / 2);
  for (size_t i = 1; i < node.children.size(); i += 2) {
    const Node& key = node.children[i - 1];
    if (key.kind == Kind::kAttribute) continue;
    only_strings = only_strings && key.kind == Kind::kString;
    only_integers = only_integers && key.kind == Kind::kInt;
    children.push_back({format_child_name(name, key), &node.children[i], &key, i});
  }
  if (!only_strings && !only_integers) make_names_unique(children);
  return children;
}

}  // namespace ckpt
