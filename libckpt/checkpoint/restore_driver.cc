#include "checkpoint/restore_driver.h"

#include <set>

#include "checkpoint/casts.h"
#include "device/cuda/cuda_streams.h"
#include "distributed/coordinator_scope.h"

namespace ckpt {
namespace {

// Moves the names in `corrections` out of `report.restored`.
void correct_report(RestoreReport& report, const RestoreReport& corrections) {
  std::set<std::string_view> names;
  for (const auto list :
       {&RestoreReport::missing, &RestoreReport::unexpected, &RestoreReport::skipped}) {
    for (const std::string& name : corrections.*list) {
      if (names.insert(name).second) (report.*list).push_back(name);
    }
  }
  if (names.empty()) return;
  std::erase_if(report.restored, [&](const std::string& name) { return names.contains(name); });
}

}  // namespace

RestoreReport run_restore(const RestoreRequest& request, RestoreAdapter& adapter,
                          Coordinator& coordinator) {
  reject_stream_capture(request.target.streams);
  const CancellationScope scope = make_cancellation_scope(coordinator);
  Source& source = request.source;
  Restore restore(source, request.target, request.options, coordinator, request.sharing);
  const RestorePlan& plan = restore.plan();
  RestoreReport report = plan.report;
  const auto apply_corrections = [&](const RestoreReport& corrections) {
    correct_report(report, corrections);
    if (request.options.strict) check_report_complete(report, source.info());
  };
  check_cast_ranges(restore, source, request.target);
  adapter.allocate_tensors(plan, [&](const State& targets, std::span<const TensorCopy> copies) {
    restore.read(targets, copies, /*collective=*/true);
  });
  bool is_committed = false;
  try {
    apply_corrections(adapter.prepare_changes(plan));
    if (request.check) request.check(report);
    restore.fill_in_place([&] { is_committed = true; });
    adapter.mark_written(plan.copies);
    adapter.mark_written(plan.casts);
    apply_casts(restore, source, request.target, adapter);
    apply_corrections(adapter.apply_changes());
    coordinator.barrier();
  } catch (const Error& error) {
    if (is_committed) throw make_partly_overwritten_error(error);
    adapter.roll_back();
    throw;
  } catch (...) {
    if (!is_committed) adapter.roll_back();
    throw;
  }
  return report;
}

}  // namespace ckpt
