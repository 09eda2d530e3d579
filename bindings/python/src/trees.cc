#include "trees.h"

#include <algorithm>
#include <bit>
#include <utility>
#include <vector>

#include "base/strings.h"
#include "base/throw_error.h"
#include "callbacks.h"
#include "state/large_trees.h"
#include "state/names.h"

namespace ckpt::python {
namespace {

// Larger bytes objects go to the `convert` callback, which stores them as tensors.
constexpr size_t kMaxInlineBytes = 1 << 20;
constexpr size_t kMinTruncatedSize = 1024;

nb::object steal_or_throw(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

bool is_scalar(nb::handle value) {
  PyObject* object = value.ptr();
  return PyFloat_CheckExact(object) || PyLong_CheckExact(object) || PyUnicode_CheckExact(object);
}

// Adds to `total_bytes` a lower bound on the stored size of the strings and bytes in the built-in
// containers of `value`, and throws as soon as it exceeds the limit. Returns false at a depth that
// TreeEncoder rejects.
bool check_text_size(nb::handle value, size_t& total_bytes, int depth = 0) {
  PyObject* object = value.ptr();
  ++total_bytes;
  if (PyUnicode_CheckExact(object)) total_bytes += nb::len(value);
  if (PyBytes_CheckExact(object) && nb::len(value) <= kMaxInlineBytes)
    total_bytes += nb::len(value);
  check_stored_tree_size(total_bytes);
  if (depth > kMaxDepth) return false;
  const auto check_item = [&](nb::handle item) {
    return check_text_size(item, total_bytes, depth + 1);
  };
  if (PyList_CheckExact(object) || PyTuple_CheckExact(object)) {
    return std::all_of(value.begin(), value.end(), check_item);
  }
  if (!PyDict_CheckExact(object)) return true;
  for (const auto [key, item] : nb::borrow<nb::dict>(value)) {
    if (!check_item(key) || !check_item(item)) return false;
  }
  return true;
}

class TreeEncoder {
 public:
  TreeEncoder(nb::handle root, nb::handle convert, ContiguousTensors& tensors,
              bool truncate_scalars)
      : root_(root), convert_(convert), tensors_(tensors), truncate_scalars_(truncate_scalars) {}

  Node walk(nb::handle value) {
    PyObject* object = value.ptr();
    if (value.is_none()) return {};
    if (PyBool_Check(object)) return {Kind::kBool, object == Py_True};
    if (PyFloat_CheckExact(object)) {
      return {Kind::kFloat, std::bit_cast<int64_t>(PyFloat_AsDouble(object))};
    }
    if (PyLong_CheckExact(object)) {
      int overflow = 0;
      const int64_t number = PyLong_AsLongLongAndOverflow(object, &overflow);
      if (overflow == 0) return Node::integer(number);
    }
    if (PyUnicode_CheckExact(object)) {
      count_text(static_cast<size_t>(PyUnicode_GetLength(object)));
      return {Kind::kString, 0, from_str(value)};
    }
    if (PyBytes_CheckExact(object)) {
      const auto bytes = nb::borrow<nb::bytes>(value);
      if (bytes.size() <= kMaxInlineBytes) {
        count_text(bytes.size());
        return {Kind::kBytes, 0, {bytes.c_str(), bytes.size()}};
      }
    }
    if (PyList_CheckExact(object)) return add_children(Node::list(), value);
    if (PyTuple_CheckExact(object)) return add_children({Kind::kList, 0, "tuple"}, value);
    if (PyDict_CheckExact(object)) return add_children(Node::dict(), value);
    if (!value.type().is(tagged_type_)) {
      const std::optional<TensorId> id = tensors_.add_if_untagged(value);
      return id ? Node::tensor(*id) : walk(convert(value));
    }

    const TaggedNode& tagged = *nb::inst_ptr<TaggedNode>(value);
    Node node{tagged.kind, tagged.number, tagged.text};
    if (!tagged.children.is_none()) node = add_children(std::move(node), tagged.children);
    // A set's order differs from process to process.
    if (node.text == "set" || node.text == "frozenset") {
      std::sort(node.children.begin(), node.children.end());
    }
    return node;
  }

 private:
  // Enforces the size limit before `bytes` of text are copied. Once the total is large, the entire
  // state is measured, so that an oversized one is rejected before most of it is copied.
  void count_text(size_t bytes) {
    constexpr size_t kMeasureThreshold = size_t{32} << 20;
    if (truncate_scalars_) return;  // The target of a restore is not stored.
    const size_t previous_bytes = std::exchange(text_bytes_, text_bytes_ + bytes);
    check_stored_tree_size(text_bytes_);
    if (previous_bytes < kMeasureThreshold && text_bytes_ >= kMeasureThreshold) {
      size_t total_bytes = 0;
      check_text_size(root_, total_bytes);
    }
  }

  [[nodiscard]] std::string format_name(size_t levels = SIZE_MAX) const {
    std::string result;
    for (size_t i = 0; i < std::min(levels, path_.size()); ++i) {
      const Node& parent = *path_[i];
      const size_t count = parent.children.size();
      if (parent.kind == Kind::kList) result = join(result, std::to_string(count));
      if (parent.kind == Kind::kDict && count % 2 == 1) {
        result = join(result, format_key_name(parent.children.back()));
      }
    }
    return format_entry_name(result);
  }

  nb::object convert(nb::handle value) const {
    try {
      return convert_(value);
    } catch (nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) throw;
      const nb::object type = import_error_attribute("InvalidError");
      nb::raise_from(error, type, "cannot use %s: %s", format_name().c_str(),
                     from_str(nb::str(error.value())).c_str());
    }
  }

  // Containers inside an object, such as an optimizer, stay complete: a restore reads their items.
  [[nodiscard]] bool can_truncate(const Node& node, nb::handle children) const {
    const auto is_object = [](const Node* parent) { return parent->kind == Kind::kObject; };
    if (!truncate_scalars_ || nb::len(children) < kMinTruncatedSize || path_.empty() ||
        std::ranges::any_of(path_, is_object)) {
      return false;
    }
    const nb::object items =
        node.kind == Kind::kDict ? nb::borrow<nb::dict>(children).values() : nb::borrow(children);
    return std::all_of(items.begin(), items.end(), is_scalar);
  }

  Node add_children(Node node, nb::handle children) {
    if (std::ssize(path_) >= kMaxDepth) {
      throw_error(
          ErrorCode::kInvalid,
          "cannot store {}: it contains itself, or nests more than {} levels deep. Flatten it.",
          format_name(4), kMaxDepth);
    }
    const size_t count = can_truncate(node, children) ? 1 : nb::len(children);
    path_.push_back(&node);
    if (node.kind == Kind::kDict) {
      reserve_children(node, 2 * count);
      for (const auto [key, value] : nb::borrow<nb::dict>(children)) {
        if (node.children.size() == 2 * count) break;
        Node key_node = walk(key);
        if (!is_plain(key_node)) {
          throw_error(ErrorCode::kInvalid,
                      "cannot store {}: one of its keys is a tensor. Use names as keys.",
                      format_name());
        }
        node.children.push_back(std::move(key_node));
        node.children.push_back(walk(value));
      }
    } else {
      reserve_children(node, count);
      for (const nb::handle child : children) {
        if (node.children.size() == count) break;
        node.children.push_back(walk(child));
      }
    }
    path_.pop_back();
    return node;
  }

  nb::handle root_;
  nb::handle convert_;
  ContiguousTensors& tensors_;
  bool truncate_scalars_;
  size_t text_bytes_ = 0;
  nb::handle tagged_type_ = nb::type<TaggedNode>();
  std::vector<const Node*> path_;  // The containers being filled, outermost first.
};

}  // namespace

nb::object to_str(std::string_view text) {
  return steal_or_throw(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "surrogatepass"));
}

std::string from_str(nb::handle text) {
  Py_ssize_t size = 0;
  if (const char* utf8 = PyUnicode_AsUTF8AndSize(text.ptr(), &size)) {
    return {utf8, static_cast<size_t>(size)};
  }
  PyErr_Clear();
  const auto bytes = nb::borrow<nb::bytes>(
      steal_or_throw(PyUnicode_AsEncodedString(text.ptr(), "utf-8", "surrogatepass")));
  return {bytes.c_str(), bytes.size()};
}

std::vector<TensorCopy> to_copies(const nb::list& reads) {
  std::vector<TensorCopy> copies;
  copies.reserve(reads.size());
  for (const nb::handle item : reads) {
    copies.push_back({nb::cast<TensorId>(item[0]), nb::cast<TensorId>(item[1]), from_str(item[2])});
  }
  return copies;
}

Node to_node(nb::handle value, nb::handle convert, ContiguousTensors& tensors,
             bool truncate_scalars) {
  return TreeEncoder(value, convert, tensors, truncate_scalars).walk(value);
}

nb::object from_node(const Node& node, const nb::list& tensors, nb::handle rebuild) {
  if (node.kind == Kind::kTensor && node.text.empty()) return tensors[node.number];
  switch (node.kind) {
    case Kind::kNone:
      return nb::none();
    case Kind::kBool:
      return nb::bool_(node.number != 0);
    case Kind::kInt:
      return nb::int_(node.number);
    case Kind::kFloat:
      return nb::float_(std::bit_cast<double>(node.number));
    case Kind::kString:
      return to_str(node.text);
    case Kind::kBytes:
      return nb::bytes(node.text.data(), node.text.size());
    case Kind::kObject:
      return from_node(node.children[0], tensors, rebuild);
    case Kind::kDict: {
      nb::dict entries;
      nb::object attributes = node.text.empty() ? nb::object() : nb::dict();
      for (size_t i = 0; i < node.children.size(); i += 2) {
        const Node& key = node.children[i];
        if (key.kind != Kind::kAttribute) {
          entries[from_node(key, tensors, rebuild)] =
              from_node(node.children[i + 1], tensors, rebuild);
        } else if (attributes.is_valid()) {
          attributes[to_str(key.text)] = from_node(node.children[i + 1], tensors, rebuild);
        }
      }
      if (node.text.empty()) return entries;
      return rebuild(node.kind, to_str(node.text), 0, nb::make_tuple(entries, attributes));
    }
    default:
      nb::list items;
      for (const Node& child : node.children) items.append(from_node(child, tensors, rebuild));
      if (node.kind == Kind::kList && node.text.empty()) return items;
      if (node.kind == Kind::kList && node.text == "tuple") return nb::tuple(items);
      return rebuild(node.kind, to_str(node.text), node.number, items);
  }
}

}  // namespace ckpt::python
