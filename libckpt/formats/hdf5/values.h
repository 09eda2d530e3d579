// Reads and writes attributes and non-tensor datasets as non-tensor values.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "ckpt/state/node.h"
#include "formats/hdf5/library.h"

namespace ckpt::hdf5 {

/// The maximum memory for a file's tree, including its non-tensor values.
inline constexpr int64_t kMaxTreeBytes = 1 << 30;

/// Counts memory against kMaxTreeBytes before it is allocated.
class AllocationLimit {
 public:
  explicit AllocationLimit(uint64_t file_size) : file_size_(file_size) {}

  /// Charges for a variable-length string. Throws Hdf5Error if `length` exceeds the file size.
  void charge_for_string(uint32_t length);

  /// Charges `count * size` bytes. Beyond the limit, throws kInvalid with a message that has no
  /// subject.
  void charge(int64_t count, int64_t size);
  [[nodiscard]] int64_t used_bytes() const { return used_bytes_; }

 private:
  uint64_t file_size_;
  int64_t used_bytes_ = 0;
};

/// Transfers all elements between `memory` and an attribute or dataset, as `type`.
using Transfer = std::function<herr_t(hid_t type, void* memory)>;

/// Reads a number, a string, a list of strings or a NumPy array. Returns nullopt for a type that is
/// only meaningful inside the file, or that NumPy lacks.
std::optional<Node> read_value(hid_t type, hid_t space, const Transfer& read,
                               AllocationLimit& allocation_limit);

/// Returns a dict of the attributes of `object` that read_value() supports.
Node read_attributes(hid_t object, AllocationLimit& allocation_limit);

/// Calls `write` with the type, dataspace and data of `value`. Returns false if `value` is not of a
/// kind that read_value() returns.
bool write_value(const Node& value,
                 const std::function<void(hid_t type, hid_t space, const void* memory)>& write);

/// Returns the placeholder node for a dataset that read_value() does not support.
Node make_unreadable_placeholder();

}  // namespace ckpt::hdf5
