#include "formats/pickle/limits.h"

#include <array>
#include <initializer_list>

#include "formats/pickle/opcodes.h"

namespace ckpt::pickle {
namespace {

// Every default is zero: when optimizing, GCC 16.2 drops a non-zero default from elements of
// kOpcodeLayouts that are not assigned.
struct OpcodeLayout {
  uint8_t value_count = 0;
  uint8_t reference_count = 0;
  uint8_t fixed_bytes = 0;      // The size of a fixed-width argument.
  uint8_t length_bytes = 0;     // The size of the length prefix of a variable-width argument.
  uint8_t line_count = 0;       // The number of newline-terminated arguments.
  bool continues_scan = false;  // False for STOP and for unknown opcodes.
};

constexpr auto kOpcodeLayouts = [] {
  std::array<OpcodeLayout, 256> layouts{};
  const auto define = [&](std::initializer_list<Opcode> opcodes, OpcodeLayout layout) {
    layout.continues_scan = true;
    for (const Opcode opcode : opcodes) layouts[static_cast<uint8_t>(opcode)] = layout;
  };
  define(
      {kPop, kPopMark, kAppend, kAppends, kAddItems, kSetItem, kSetItems, kBuild, kReadonlyBuffer},
      {});
  define({kProto}, {.fixed_bytes = 1});
  define({kFrame}, {.fixed_bytes = 8});
  define({kMark, kDup, kMemoize}, {.reference_count = 1});
  define({kBinGet, kBinPut}, {.reference_count = 1, .fixed_bytes = 1});
  define({kLongBinGet, kLongBinPut}, {.reference_count = 1, .fixed_bytes = 4});
  define({kGet, kPut}, {.value_count = 1, .reference_count = 1, .line_count = 1});
  define({kNone, kNewTrue, kNewFalse, kEmptyList, kEmptyTuple, kEmptyDict, kEmptySet, kList,
          kFrozenSet, kDict, kTuple, kTuple1, kTuple2, kTuple3, kStackGlobal, kReduce, kNewObj,
          kNewObjEx, kBinPersId},
         {.value_count = 1});
  define({kBinInt1}, {.value_count = 1, .fixed_bytes = 1});
  define({kBinInt2}, {.value_count = 1, .fixed_bytes = 2});
  define({kBinInt}, {.value_count = 1, .fixed_bytes = 4});
  define({kBinFloat}, {.value_count = 1, .fixed_bytes = 8});
  define({kLong1, kShortBinString, kShortBinUnicode, kShortBinBytes},
         {.value_count = 1, .length_bytes = 1});
  define({kLong4, kBinString, kBinUnicode, kBinBytes}, {.value_count = 1, .length_bytes = 4});
  define({kBinUnicode8, kBinBytes8, kByteArray8}, {.value_count = 1, .length_bytes = 8});
  define({kInt, kLong, kFloat, kString, kUnicode}, {.value_count = 1, .line_count = 1});
  define({kGlobal}, {.value_count = 1, .line_count = 2});
  define({kObj}, {.value_count = 2});
  define({kPersId}, {.value_count = 2, .line_count = 1});
  define({kInst}, {.value_count = 3, .line_count = 2});
  return layouts;
}();

}  // namespace

OpcodeCounts check_opcode_counts(Input& input, int64_t existing_value_count) {
  const size_t start = input.position();
  OpcodeCounts counts;
  while (true) {
    const OpcodeLayout& layout = kOpcodeLayouts[static_cast<uint8_t>(input.read(1)[0])];
    if (!layout.continues_scan) break;
    counts.values += layout.value_count;
    counts.references += layout.reference_count;
    if (existing_value_count + counts.values > kMaxValues || counts.references > kMaxReferences) {
      throw_parse_error(ErrorCode::kInvalid,
                        "has a pickle that exceeds the limit of {} values or {} references to them",
                        kMaxValues, kMaxReferences);
    }
    input.read(layout.length_bytes > 0 ? input.read_integer(layout.length_bytes)
                                       : layout.fixed_bytes);
    for (int i = 0; i < layout.line_count; ++i) input.read_line();
  }
  input.rewind_to(start);
  return counts;
}

}  // namespace ckpt::pickle
