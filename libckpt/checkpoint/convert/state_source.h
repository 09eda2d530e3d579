#pragma once

#include "formats/nodes.h"

namespace ckpt {

/// A State as a Source. Only an unsharded tensor that has a view can be read.
class StateSource final : public InlineSource {
 public:
  /// `state` must outlive this. `rank_count` is the number of ranks that it describes.
  explicit StateSource(const State& state, int rank_count = 1)
      : state_(state), info_{"the state", "state", 1, {}, rank_count} {}

  [[nodiscard]] const SourceInfo& info() const override { return info_; }
  [[nodiscard]] const Node& tree() const override { return state_.tree; }
  [[nodiscard]] const TensorInfo& tensor(TensorId id) const override {
    return state_.tensors.at(id).info;
  }
  [[nodiscard]] int64_t chunk_count(TensorId /*id*/) const override { return 1; }
  std::vector<Error> verify(const ProgressCallback& /*on_progress*/) override { return {}; }
  void read(std::span<const Read> reads, const ReadOptions& options) override;

 private:
  const State& state_;
  SourceInfo info_;
};

}  // namespace ckpt
