// Data-parallel ranks have equal parameters, but different buffers, such as BatchNorm statistics. A
// checkpoint stores the buffers of every rank. A program that expects a single state dict gets the
// first rank's buffers, as if that rank had saved them.
#pragma once

#include <string_view>

#include "ckpt/state/state.h"

namespace ckpt {

/// Attribute of a state dict in which only buffers and extra state differ by rank.
inline constexpr std::string_view kReplicatedAttribute = "replicated";

/// Whether the entry `key` of a state dict is a buffer or extra state. `role` is that of its
/// tensor, which is kPlain in a state dict that was saved without its module.
bool is_buffer_entry(const Node& key, Role role);

/// Whether `dict` has kReplicatedAttribute.
bool is_replicated_dict(const Node& dict);

/// The value of the lowest rank that has one, or None. The values of `by_rank` must be inline.
const Node& get_first_rank_value(const Node& by_rank);

/// Replaces each per-rank entry of the replicated dicts in `tree` with the first rank's value.
/// Per-rank values must be inline.
void select_first_rank_buffers(Node& tree);

}  // namespace ckpt
