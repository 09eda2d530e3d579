// Conversion between Python values and the core's tree. Common built-in types are converted here,
// for speed, and all others by a callback into the package.
#pragma once

#include <nanobind/nanobind.h>

#include <string>
#include <string_view>
#include <vector>

#include "ckpt/state/node.h"
#include "contiguous_tensors.h"
#include "planning/restore/match.h"

namespace ckpt::python {

namespace nb = nanobind;

/// The package's representation of a Node. `children` is a list, a dict or None.
struct TaggedNode {
  Kind kind;
  std::string text;
  nb::object children;
  int64_t number = 0;
};

/// `convert(value)` returns a TaggedNode or a built-in value. The value's name is added to its
/// errors. With `truncate_scalars`, a long container of scalars keeps only its first item, which
/// suffices for a restore because that replaces the container.
Node to_node(nb::handle value, nb::handle convert, ContiguousTensors& tensors,
             bool truncate_scalars);

/// `rebuild(kind, text, number, children)` returns the value of any node that is not built in.
/// An untagged tensor node is looked up in `tensors`.
nb::object from_node(const Node& node, const nb::list& tensors, nb::handle rebuild);

/// Convert between str and UTF-8, preserving lone surrogates.
nb::object to_str(std::string_view text);
std::string from_str(nb::handle text);

/// Converts a list of (saved id, target id, name) tuples.
std::vector<TensorCopy> to_copies(const nb::list& reads);

}  // namespace ckpt::python
