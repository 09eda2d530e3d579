// The checks that run on every launch, and the state that they share with the optional checks.
#pragma once

#include <optional>

#include "doctor/checks/gpu_selection.h"
#include "doctor/rendezvous/rendezvous.h"

namespace ckpt::doctor {

class CheckContext {
 public:
  /// Validates `options`, which must outlive this object, and the launcher's variables.
  explicit CheckContext(const Options& options);

  /// Selects this rank's GPU and joins the rendezvous, unless `report` already has a fatal finding.
  /// `check_list` names the checks that follow, and must be equal on all ranks.
  void join_rendezvous(const std::string& check_list);

  /// Collective: sets the rank and host of each result in `local_results`, and returns `reduce`
  /// applied to the results of all ranks. Throws Rendezvous::RankLost.
  StepResult exchange(StepResults local_results, const ReduceFunction& reduce, Time deadline);

  /// Collective: merges the findings of all ranks into `report`. Returns true if none is fatal.
  bool share_findings(StepResults local_results, Time deadline);

  void add_findings(const std::vector<Finding>& findings);
  void add_note(std::string check, std::string text);

  [[nodiscard]] Seconds get_timeout() const { return Seconds(membership.timeout); }

  Job job;
  Report report;
  GpuList visible_gpus;
  GpuSelection selection;
  RendezvousResult membership;

 private:
  Time start_ = now();
  std::optional<Rendezvous> rendezvous_;
};

}  // namespace ckpt::doctor
