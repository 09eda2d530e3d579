// Buffers that differ by rank, in formats whose own loaders expect one tensor for each name and no
// other tensors. The first rank's is stored under the name, and the others' in the tree metadata.
#pragma once

#include <cstdint>

#include "formats/file_source.h"

namespace ckpt {

/// The maximum total size of the other ranks' buffers. In hexadecimal they take twice as much of a
/// safetensors header, which is limited to 100 MB.
inline constexpr int64_t kMaxPackedBufferBytes = 32 << 20;

/// Whether `value`, an entry of a dict, is a buffer with one inline value for each of several
/// ranks. `in_replicated_dict` is is_replicated_dict() of that dict.
bool is_rank_buffer(const Source& source, const Node& value, bool in_replicated_dict);

/// Replaces each such entry in `tree` with the first rank's value.
void drop_rank_buffers(const Source& source, Node& tree);

/// The same, but keeps the other ranks' values, as non-tensor values in an attribute of the dict.
/// Throws kInvalid if they exceed kMaxPackedBufferBytes.
void pack_rank_buffers(Source& source, Node& tree);

/// Reverses pack_rank_buffers() for an untrusted tree, adding in-memory tensors to `source`.
void unpack_rank_buffers(FileSource& source, Node& tree);

}  // namespace ckpt
