// The extension point for adding a C++ type to a TrainState.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "ckpt/base/error.h"
#include "ckpt/state/state.h"

namespace ckpt {

class Encoder;
class TensorLibrary;
struct Decoder;

/// Type-erased access to one of the caller's values. `name` is its full name, for error messages.
struct Entry {
  /// Returns the value as a tree. Called at each save and restore.
  std::function<Node(Encoder&, const std::string& name)> encode;
  /// Validates the saved value `change`, and queues its assignment in the Decoder. Not called for
  /// tensors that are filled in place.
  std::function<void(const Node& change, Decoder&, const std::string& name)> decode{};
};

/// Specialize it with `static Entry entry(T& value)`. If the entry does not refer to `value`
/// itself, as for a handle, take it by value or by const reference, and temporaries will be
/// accepted.
template <class T>
struct Adapter {};

template <class T>
concept Adaptable = requires(T&& value) {
  { Adapter<std::remove_cvref_t<T>>::entry(std::forward<T>(value)) } -> std::same_as<Entry>;
};

template <Adaptable T>
Entry make_entry(T&& value) {
  return Adapter<std::remove_cvref_t<T>>::entry(std::forward<T>(value));
}

template <>
struct Adapter<Entry> {
  static Entry entry(Entry value) { return value; }
};

/// Collects the tensors of a state while its entries are encoded.
class Encoder {
 public:
  enum class Purpose { kSave, kRestore };

  Encoder(const Entry& root, Purpose purpose);

  [[nodiscard]] bool is_restoring() const { return purpose_ == Purpose::kRestore; }

  /// Registers an unsharded tensor. Equal views are tied; empty views only if `identity` is equal
  /// too.
  Node add(const DType& dtype, View view, const std::string& name, const void* identity = nullptr);

  /// Declares that tensor `id`, and its optimizer state, are the box at `offset` of `global_shape`.
  void declare_shard(TensorId id, Dims global_shape, Dims offset, const std::string& name);

  /// Returns the GPUs of the state's tensors, or else that of this thread's current context.
  std::vector<Device> gpus();

  /// Returns the state's TensorLibrary, which is created on first use. A state has at most one.
  template <class Library>
  Library& use() {
    if (!library) library = std::make_shared<Library>();
    return dynamic_cast<Library&>(*library);
  }

  State state;
  std::shared_ptr<TensorLibrary> library;

 private:
  void shard_optimizer_state();

  Purpose purpose_;
  std::multimap<const void*, TensorId> tensors_by_address_;
  std::map<TensorId, std::pair<Dims, Dims>> shards_;
  std::vector<Device> gpus_;
  std::optional<std::vector<Device>> cached_gpus_;
};

/// Collects the changes of a restore. None is applied until all entries of all ranks are validated.
struct Decoder {
  Encoder& target;
  std::vector<std::function<void()>> changes{};
  std::vector<std::string> skipped{};  ///< Saved values that have no target.
};

/// Throws kInvalid: `cannot use "<name>": <reason>`.
[[noreturn]] void throw_invalid_value(const std::string& name, const std::string& reason);

/// Throws kMismatch: `"<name>" was saved as <what it is>, but the target value is <target_type>`.
[[noreturn]] void throw_type_mismatch(const Node& saved, const std::string& name,
                                      const std::string& target_type);

}  // namespace ckpt
