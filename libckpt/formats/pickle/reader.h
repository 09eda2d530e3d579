#pragma once

#include <unordered_map>
#include <vector>

#include "formats/pickle/graph.h"
#include "formats/pickle/input.h"

namespace ckpt::pickle {

/// The input offsets of values, for replacing single opcodes in a pickle.
struct Trace {
  /// An opcode that pushed a string or an integer, possibly from the memo; or a FRAME, with a null
  /// `value`.
  struct Step {
    size_t begin = 0;
    size_t end = 0;
    const Value* value = nullptr;
  };

  std::vector<Step> steps;
  /// For each tuple, the offset of the opcode that pushed each item.
  std::unordered_map<const Value*, std::vector<size_t>> item_positions;
};

/// Reads one pickle of protocol 0 to 5. Executes nothing, does not recurse, and uses time and
/// memory linear in the input size. Translates Python 2's names of built-ins to Python 3's.
/// Throws kInvalid, before allocating any value, if the pickle exceeds a limit of limits.h or its
/// values would not fit in memory.
Value* read(Input& input, Graph& graph, Trace* trace = nullptr);

}  // namespace ckpt::pickle
