// The size limits of a pickle, which the reader and the writer both enforce.
#pragma once

#include <cstdint>

#include "formats/pickle/input.h"

namespace ckpt::pickle {

/// The maximum number of values in a graph that pickles are read into.
inline constexpr int64_t kMaxValues = 32 << 20;

/// The maximum number of MARK, DUP and memo opcodes in one pickle.
inline constexpr int64_t kMaxReferences = 2 * kMaxValues;

struct OpcodeCounts {
  int64_t values = 0;      ///< An upper bound on the values that reading adds to a graph.
  int64_t references = 0;  ///< See kMaxReferences.
};

/// Counts the opcodes of the next pickle of `input`, without consuming it or allocating values.
/// Stops at STOP, or at an unsupported opcode. Throws kInvalid if the pickle exceeds a limit when
/// it is read into a graph of `existing_value_count` values.
OpcodeCounts check_opcode_counts(Input& input, int64_t existing_value_count = 0);

}  // namespace ckpt::pickle
