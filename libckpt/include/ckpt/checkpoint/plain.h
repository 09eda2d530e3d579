// Non-tensor values. Each is stored as its Python equivalent, and is replaced entirely on restore.
#pragma once

#include <array>
#include <bit>
#include <concepts>
#include <deque>
#include <filesystem>
#include <limits>
#include <locale>
#include <map>
#include <optional>
#include <sstream>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "ckpt/checkpoint/entry.h"

namespace ckpt {

/// Specialize it with `static Node write(const T&)` and `static T read(const Node&, name)`.
template <class T>
struct Plain {};

template <class T>
concept PlainValue = requires(const T& value) { Plain<T>::write(value); };

/// The to_* and get_* functions throw kMismatch if `node` does not convert without loss.
namespace plain {
Node from_unsigned(uint64_t value);
Node from_text(const std::string& text);
int64_t to_signed(const Node& node, const std::string& name, int64_t min_value, int64_t max_value);
uint64_t to_unsigned(const Node& node, const std::string& name, uint64_t max_value);
double to_double(const Node& node, const std::string& name);
std::string to_text(const Node& node, const std::string& name);
const std::vector<Node>& get_items(const Node& node, const std::string& name,
                                   std::optional<size_t> count = std::nullopt);
}  // namespace plain

template <std::integral T>
struct Plain<T> {
  using Limits = std::numeric_limits<T>;

  static Node write(T value) {
    if constexpr (std::same_as<T, bool>) return {Kind::kBool, value};
    return Limits::is_signed ? Node::integer(value) : plain::from_unsigned(value);
  }
  static T read(const Node& node, const std::string& name) {
    if constexpr (Limits::is_signed) {
      return static_cast<T>(plain::to_signed(node, name, Limits::min(), Limits::max()));
    } else {
      return static_cast<T>(plain::to_unsigned(node, name, Limits::max()));
    }
  }
};

template <class T>
  requires std::same_as<T, float> || std::same_as<T, double>
struct Plain<T> {
  static Node write(double value) { return {Kind::kFloat, std::bit_cast<int64_t>(value)}; }
  static T read(const Node& node, const std::string& name) {
    return static_cast<T>(plain::to_double(node, name));
  }
};

template <class T>
  requires std::is_enum_v<T>
struct Plain<T> {
  using Number = std::underlying_type_t<T>;

  static Node write(T value) { return Plain<Number>::write(static_cast<Number>(value)); }
  static T read(const Node& node, const std::string& name) {
    return static_cast<T>(Plain<Number>::read(node, name));
  }
};

template <>
struct Plain<std::string> {
  static Node write(const std::string& text) { return plain::from_text(text); }
  static std::string read(const Node& node, const std::string& name) {
    return plain::to_text(node, name);
  }
};

template <>
struct Plain<std::filesystem::path> {
  static Node write(const std::filesystem::path& path) {
    Node text = plain::from_text(path);
    return text.kind == Kind::kString ? Node{Kind::kRecord, 0, "path", {text}} : text;
  }
  static std::filesystem::path read(const Node& node, const std::string& name) {
    return plain::to_text(node, name);
  }
};

/// The engines of <random>, in their standard textual representation.
template <class T>
  requires requires(T engine, std::stringstream text) {
    engine.discard(1);
    text >> engine;
  }
struct Plain<T> {
  static Node write(const T& engine) {
    std::ostringstream text;
    text.imbue(std::locale::classic());
    text << engine;
    return Node::string(text.str());
  }
  static T read(const Node& node, const std::string& name) {
    std::istringstream text(plain::to_text(node, name));
    text.imbue(std::locale::classic());
    T engine;
    text >> engine;
    if (write(engine) != node)
      throw_type_mismatch(node, name, "a random engine with another state");
    return engine;
  }
};

template <PlainValue T>
struct Plain<std::optional<T>> {
  static Node write(const std::optional<T>& value) {
    return value ? Plain<T>::write(*value) : Node{};
  }
  static std::optional<T> read(const Node& node, const std::string& name) {
    return node.kind == Kind::kNone ? std::nullopt : std::optional(Plain<T>::read(node, name));
  }
};

template <class List>
struct PlainList {
  using Item = Plain<typename List::value_type>;

  static Node write(const List& list) {
    Node node = Node::list();
    for (const auto& item : list) node.children.push_back(Item::write(item));
    return node;
  }
  static List read(const Node& node, const std::string& name) {
    List list;
    for (const Node& item : plain::get_items(node, name)) list.push_back(Item::read(item, name));
    return list;
  }
};

template <PlainValue T>
struct Plain<std::vector<T>> : PlainList<std::vector<T>> {};
template <PlainValue T>
struct Plain<std::deque<T>> : PlainList<std::deque<T>> {};

template <class Tuple>
struct PlainTuple {
  static Node write(const Tuple& tuple) {
    return std::apply(
        []<class... T>(const T&... items) {
          return Node{Kind::kList, 0, "tuple", {Plain<T>::write(items)...}};
        },
        tuple);
  }
  static Tuple read(const Node& node, const std::string& name) {
    Tuple tuple;
    const Node* next = plain::get_items(node, name, std::tuple_size_v<Tuple>).data();
    std::apply([&]<class... T>(T&... items) { ((items = Plain<T>::read(*next++, name)), ...); },
               tuple);
    return tuple;
  }
};

template <PlainValue... T>
struct Plain<std::tuple<T...>> : PlainTuple<std::tuple<T...>> {};
template <PlainValue A, PlainValue B>
struct Plain<std::pair<A, B>> : PlainTuple<std::pair<A, B>> {};
template <PlainValue T, size_t N>
struct Plain<std::array<T, N>> : PlainTuple<std::array<T, N>> {};

template <PlainValue Key, PlainValue T>
struct Plain<std::map<Key, T>> {
  static Node write(const std::map<Key, T>& map) {
    Node node = Node::dict();
    for (const auto& [key, value] : map) node.add(Plain<Key>::write(key), Plain<T>::write(value));
    return node;
  }
  static std::map<Key, T> read(const Node& node, const std::string& name) {
    if (node.kind != Kind::kDict) throw_type_mismatch(node, name, "a map");
    std::map<Key, T> map;
    for (size_t i = 0; i < node.children.size(); i += 2) {
      if (node.children[i].kind == Kind::kAttribute) continue;
      map[Plain<Key>::read(node.children[i], name)] = Plain<T>::read(node.children[i + 1], name);
    }
    return map;
  }
};

template <PlainValue T>
struct Adapter<T> {
  static Entry entry(T& value) {
    return {[&value](Encoder& encoder, const std::string&) {
              // An object is matched by name even if its container has only non-tensor values.
              return encoder.is_restoring() ? Node::object(tag::kStateful, {})
                                            : Plain<T>::write(value);
            },
            [&value](const Node& change, Decoder& decoder, const std::string& name) {
              decoder.changes.emplace_back(
                  [&value, saved = Plain<T>::read(change, name)] { value = saved; });
            }};
  }
};

}  // namespace ckpt
