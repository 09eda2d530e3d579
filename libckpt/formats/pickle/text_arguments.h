// Parsers for the opcode arguments that protocols 0 and 1 write as lines of text.
#pragma once

#include <string>
#include <string_view>

#include "formats/pickle/graph.h"

namespace ckpt::pickle {

Value* parse_integer(Graph& graph, std::string_view line);
Value* parse_float(Graph& graph, std::string_view line);

/// Returns the bytes of a Python 2 string literal.
std::string parse_string_literal(std::string_view line);

/// Decodes Python's "raw-unicode-escape" encoding to UTF-8.
std::string parse_unicode(std::string_view line);

}  // namespace ckpt::pickle
