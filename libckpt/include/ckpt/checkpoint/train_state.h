#pragma once

#include <map>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "ckpt/checkpoint/plain.h"

namespace ckpt {

/// A dict or a list of entries, by key or index. `members` is called at each save and restore.
using Members = std::vector<std::pair<Node, Entry>>;
Entry make_container_entry(Kind kind, std::function<Members()> members);

/// The values of a training run, by name. It stores references, so the values must outlive it. A
/// save reads their current contents, and a restore writes to them.
class TrainState {
 public:
  TrainState() = default;

  /// Creates a state that consists of `value` only: `ckpt::restore(*model, path)`.
  template <class T>
    requires(!std::same_as<std::remove_cvref_t<T>, TrainState> && Adaptable<T>)
  TrainState(T&& value)  // NOLINT(bugprone-forwarding-reference-overload): constrained.
      : root_entry_(make_entry(std::forward<T>(value))) {}

  /// Throws kInvalid if `name` is already in use. Another TrainState is nested as a dict.
  template <class T>
  TrainState& add(std::string_view name, T&& value) & {
    static_assert(Adaptable<T>,
                  "A TrainState holds references: pass a variable that is not const, of a type "
                  "that has an Adapter. LibTorch types need <ckpt/libtorch.h>.");
    return add_entry(name, make_entry(std::forward<T>(value)));
  }

  /// Returns an rvalue, so that an enclosing state takes ownership of it.
  template <class T>
  TrainState add(std::string_view name, T&& value) && {
    return std::move(add(name, std::forward<T>(value)));
  }

  /// Returns an entry that refers to this object.
  [[nodiscard]] Entry entry() const;

 private:
  TrainState& add_entry(std::string_view name, Entry entry);

  Entry root_entry_;
  Members members_;
  std::set<std::string> names_;
};

template <>
struct Adapter<TrainState> {
  static Entry entry(const TrainState& state) { return state.entry(); }
  static Entry entry(TrainState&& state);
};

template <class T>
  requires(!PlainValue<T> && Adaptable<T&>)
struct Adapter<std::vector<T>> {
  static Entry entry(std::vector<T>& list) {
    return make_container_entry(Kind::kList, [&list] {
      Members members;
      for (T& item : list)
        members.emplace_back(Node::integer(std::ssize(members)), make_entry(item));
      return members;
    });
  }
};

template <PlainValue Key, class T>
  requires(!PlainValue<T> && Adaptable<T&>)
struct Adapter<std::map<Key, T>> {
  static Entry entry(std::map<Key, T>& map) {
    return make_container_entry(Kind::kDict, [&map] {
      Members members;
      for (auto& [key, item] : map) members.emplace_back(Plain<Key>::write(key), make_entry(item));
      return members;
    });
  }
};

/// Declares a per-rank value, which is never merged with the values of other ranks.
Entry per_rank(Entry entry);
template <Adaptable T>
Entry per_rank(T&& value) {
  return per_rank(make_entry(std::forward<T>(value)));
}

/// Declares that the tensors of `entry`, except module buffers, are equal on all ranks. Ranks then
/// compare samples of them and of their optimizer state instead of all bytes.
Entry replicated(Entry entry);
template <Adaptable T>
Entry replicated(T&& value) {
  return replicated(make_entry(std::forward<T>(value)));
}

}  // namespace ckpt
