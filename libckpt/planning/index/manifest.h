#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ckpt/state/state.h"
#include "codec/digest.h"
#include "planning/index/layout.h"

namespace ckpt {

inline constexpr int kFormatVersion = 1;
inline constexpr std::string_view kManifestName = "manifest.libckpt";

/// The block size that this release writes, which fits a per-core cache, and the maximum that the
/// format allows.
inline constexpr int64_t kBlockBytes = 512 << 10;
inline constexpr int64_t kMaxBlockBytes = 2 << 20;

/// A byte range of a part file, and its digest.
struct Extent {
  int64_t offset = 0;
  uint32_t size = 0;
  uint32_t part = 0;
  Digest digest{};
};

struct Part {
  std::string name;
  int64_t size = 0;
  bool shared = false;  ///< It may contain other checkpoints' bytes between this one's extents.
};

/// What a Manager records about a step, for later retention decisions.
struct StepInfo {
  std::string nan_parameter;  ///< The name of a parameter that contains NaN, or empty.
  std::string best_metric;    ///< The Manager's `best` option, or empty.
  bool maximize = false;      ///< Whether higher values of `best_metric` are better.
};

struct Manifest {
  uint64_t id = 0;
  int64_t block_size = kBlockBytes;
  Node tree;
  std::vector<TensorInfo> tensors;
  std::vector<uint32_t> tensor_layouts;  ///< For each tensor, an index into `layouts`.
  std::vector<Layout> layouts;
  std::vector<Part> parts;
  std::vector<Extent> pages;          ///< An empty extent is an empty page.
  std::vector<uint32_t> value_pages;  ///< For each rank, the page with its per-rank values.
  std::map<std::string, double> metrics;
  std::optional<StepInfo> step_info;  ///< Absent unless a Manager wrote the checkpoint.

  [[nodiscard]] const Layout& layout(TensorId id) const { return layouts[tensor_layouts[id]]; }
};

std::string encode_manifest(const Manifest& manifest);

/// Parses untrusted bytes into a manifest whose indices and boxes are all in range. Throws kDamaged
/// or kVersion with a message to which the caller prepends the file name.
Manifest decode_manifest(std::string_view bytes);

std::string make_part_name(uint64_t save_id, int rank);
/// Returns the name of a rank's extra part `number` (from 1), given the name of its `first` part.
std::string make_extra_part_name(std::string_view first, size_t number);
bool is_part_name(std::string_view name);

}  // namespace ckpt
