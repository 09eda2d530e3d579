#pragma once

#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "planning/restore/match.h"

namespace ckpt {

/// Extracts values from a checkpoint for one rank: selects that rank's version of each per-rank
/// value, and assigns each tensor a device.
class Extractor {
 public:
  /// How to restore a per-rank value if the rank count has changed and no `per_rank` policy
  /// applies.
  enum class Fallback { kReject, kRank0, kSavedRanksOnly };

  /// Determines the devices and the memory for the tensors of a value.
  struct Placement {
    const Node* hint =
        nullptr;  ///< The target value. Each tensor is placed like its tensor of the same name.
    TensorId parameter = -1;  ///< For optimizer state: its target parameter.
    bool on_host = false;
    bool in_place = false;      ///< Tensors of `hint` with the saved shape and dtype are filled.
    bool is_temporary = false;  ///< See TensorAllocation.
    /// `hint` is in a dict or in an object's state dict, so a saved object needs a target object.
    bool requires_objects = false;
  };

  /// Adds allocations and copies to `plan`. All arguments must outlive this object.
  Extractor(Source& source, const State& state, const MatchOptions& options, int rank,
            int rank_count, RestorePlan& plan);

  /// Returns `saved` without object and per-rank wrappers, or null if this rank must skip it.
  const Node* unwrap(const Node& saved, const std::string& name,
                     Fallback fallback = Fallback::kReject);

  /// Reserves `target` for the tensor `saved`, or with -1 marks it as unchanged, so that extract()
  /// fills it with no other tensor. The first claim wins.
  void claim_tensor(TensorId target, TensorId saved);

  /// Reports a value that unwrap() or extract() did not return, as skipped or as missing.
  void report_absent(const std::string& name);

  /// Returns the keys of a saved dict that this rank saved, or nullopt if it saved all of them.
  std::optional<std::set<Node>> get_local_keys(const Node& dict, const std::string& name);

  /// Returns a copy of `saved` for the plan. For a dict with skipped entries it returns a
  /// tag::kUpdate dict, and for any other value with a skipped part, nullopt.
  std::optional<Node> extract(const Node& saved, const std::string& name,
                              const Placement& placement);

 private:
  // Throws if `saved` holds a parameter that occurs nowhere else in the checkpoint.
  void check_is_reference(const Node& saved, const std::string& name);
  Node plan_allocation(const Node& saved, const std::string& name, const Placement& placement);
  [[nodiscard]] Device choose_device(const TensorInfo& info, const Placement& placement) const;
  [[nodiscard]] const Tensor* get_hint_tensor(const Placement& placement) const;

  Source& source_;
  const State& state_;
  const MatchOptions& options_;
  int rank_;
  int rank_count_;
  RestorePlan& plan_;
  bool is_sharded_job_;
  std::vector<Device> gpus_;                            // The GPUs of the target state.
  std::vector<std::optional<TensorId>> claims_;         // By target tensor.
  std::unordered_map<TensorId, int> reference_counts_;  // By saved tensor. Filled on first use.
  std::unordered_map<TensorId, TensorId> parameters_;  // From saved tensor to the target parameter.
  std::unordered_multimap<TensorId, int64_t> allocation_indices_;  // By saved tensor.
};

}  // namespace ckpt
