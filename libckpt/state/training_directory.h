// The conventions for the tree of another tool's training directory, which both its reader and the
// restore planner use.
#pragma once

#include <optional>
#include <string_view>

#include "ckpt/base/error.h"
#include "ckpt/state/node.h"

namespace ckpt {

/// The values of SourceInfo::format.
namespace training_format {
inline constexpr std::string_view kTrainer = "trainer";
inline constexpr std::string_view kAccelerate = "accelerate";
inline constexpr std::string_view kDeepSpeed = "deepspeed";
}  // namespace training_format

/// The top-level entries.
namespace training_key {
inline constexpr std::string_view kModel = "model";
inline constexpr std::string_view kOptimizer = "optim";
inline constexpr std::string_view kScheduler = "sched";
inline constexpr std::string_view kRng = "rng";
/// The weights file for from_pretrained(), if kModel comes from DeepSpeed's or FSDP's files.
inline constexpr std::string_view kSavedModel = "saved_model";
}  // namespace training_key

inline bool is_training_format(std::string_view format) {
  return format == training_format::kTrainer || format == training_format::kAccelerate ||
         format == training_format::kDeepSpeed;
}

/// The type of the record that replaces a top-level entry whose files could not be opened. Any
/// operation that needs the entry throws the recorded error, and the other entries stay usable.
inline constexpr std::string_view kFailedEntryType = "libckpt.failed_entry";

inline Node make_failed_entry(const Error& error) {
  return {Kind::kRecord,
          0,
          std::string(kFailedEntryType),
          {Node::integer(error.code() == ErrorCode::kDamaged ? 1 : 0), Node::string(error.what())}};
}

/// Returns the error of a node from make_failed_entry(): kDamaged, or else kInvalid.
inline std::optional<Error> get_entry_error(const Node& node) {
  if (node.kind != Kind::kRecord || node.text != kFailedEntryType || node.children.size() != 2) {
    return std::nullopt;
  }
  return Error(node.children[0].number != 0 ? ErrorCode::kDamaged : ErrorCode::kInvalid,
               node.children[1].text);
}

/// Throws the error of `node` if it is a failed entry.
inline void check_entry(const Node& node) {
  if (const std::optional<Error> error = get_entry_error(node)) throw Error(*error);
}

}  // namespace ckpt
