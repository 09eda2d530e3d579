#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "ckpt/base/error.h"
#include "ckpt/base/progress.h"
#include "ckpt/state/state.h"

namespace ckpt {

class PeerExchange;

struct SourceInfo {
  std::string path;
  std::string format;
  int version = 0;
  std::string id;  ///< Differs between two saves, even of one state to one path.
  int ranks = 1;
  int64_t files = 0;
  int64_t stored_bytes = 0;
};

/// A request to fill `into` from the same box of a saved tensor.
struct Read {
  TensorId tensor = 0;
  View into;
  std::string name;         ///< For error messages.
  bool replicated = false;  ///< Other ranks probably read the same box.
};

struct ReadOptions {
  Streams streams{};
  ProgressCallback on_progress{};
  /// Other ranks are reading concurrently, so replicated blocks are read through the page cache.
  bool shared = false;
  /// If set, the read is collective, and ranks send replicated blocks to each other.
  PeerExchange* peers = nullptr;
};

/// A readable checkpoint of any format. Thread-safe. Returned references share its lifetime.
class Source {
 public:
  virtual ~Source() = default;

  [[nodiscard]] virtual const SourceInfo& info() const = 0;
  [[nodiscard]] virtual const Node& tree() const = 0;
  [[nodiscard]] virtual const TensorInfo& tensor(TensorId id) const = 0;

  /// Returns the number of chunks in which the tensor is stored.
  [[nodiscard]] virtual int64_t chunk_count(TensorId id) const = 0;

  /// Verifies every byte that it reads, and returns when all copies have completed, including those
  /// to GPUs. If it throws, the targets may be partly overwritten.
  virtual void read(std::span<const Read> reads, const ReadOptions& options) = 0;

  /// Verifies every stored byte. Returns the corruption errors, and throws any other error.
  virtual std::vector<Error> verify(const ProgressCallback& on_progress) = 0;

  /// Returns true if any tensor data has a checksum.
  [[nodiscard]] virtual bool has_checksums() const { return false; }

  /// Where one checksum covers a full tensor, reading a slice normally reads the remainder too.
  /// After this call it does not: the caller must read all of a tensor before it trusts any of it,
  /// and the read that completes the tensor reports corruption.
  virtual void defer_checksums() {}

  /// Returns true if the checkpoint was saved with the `compress` option. May read index pages.
  [[nodiscard]] virtual bool is_compressed() { return false; }

  /// Returns the number of ranks for which the kByRank node has values.
  [[nodiscard]] int rank_count(const Node& by_rank) const;

  /// Returns the value that `rank` saved at the kByRank node `name`, or null if it saved none.
  const Node* rank_value(const Node& by_rank, int rank, const std::string& name);

 private:
  virtual const Node* find_stored_value(int64_t slot, int rank, const std::string& name) = 0;
};

/// One name of a saved tensor.
struct NamedTensor {
  std::string name;
  TensorId id = 0;
  int rank = -1;            ///< The rank that saved it, or -1 if it is not in a per-rank value.
  int rank_count = 0;       ///< The rank count of that per-rank value.
  std::string type{};       ///< The type to load it as: the `text` of its node.
  std::string parameter{};  ///< For optimizer state: the full name of its parameter, if known.
};

using CorruptionHandler = std::function<void(const std::string& name, const Error& error)>;

/// Returns every name of every tensor, in tree order. Reads the values of all ranks. A corrupt
/// value is reported to `on_corruption` if that is set, and otherwise throws.
std::vector<NamedTensor> list_tensors(Source& source, const CorruptionHandler& on_corruption = {});

}  // namespace ckpt
