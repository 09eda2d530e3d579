#include "ckpt/doctor/doctor.h"

#include "base/throw_error.h"
#include "ckpt/storage/storage.h"
#include "device/cuda/cuda_driver.h"
#include "doctor/checks/checks.h"

namespace ckpt::doctor {
namespace {

void run_gpu_checks(CheckContext& context, const Extras& extras) {
  const Job& job = context.job;
  std::vector<Gpu> gpus;
  if (job.launch.launcher == Launcher::kNone && !parse_device(job.options.device).index) {
    gpus = context.visible_gpus.gpus;
  } else if (context.selection.gpu.index >= 0) {
    gpus = {context.selection.gpu};
  }
  if (!gpus.empty() && cuda::get_status() == cuda::Status::kStarted) {
    throw_error(ErrorCode::kInvalid,
                "cannot examine GPUs once CUDA has started in this process. Call examine() first.");
  }
  if (!check_gpu_access(context, gpus)) return;
  if (!context.membership.gpu_summary.empty()) {
    check_nccl(context, gpus, extras.nccl);
  } else if (context.membership.uses_gpu) {
    context.add_note("nccl", "skipped, because some ranks use no GPU");
  }
}

}  // namespace

Report examine(const Options& options, const Extras& extras) {
  CheckContext context(options);
  if (extras.directory && extras.directory->empty())
    resolve_path(*extras.directory);  // Throws for an empty path.
  context.join_rendezvous(extras.directory ? "doctor with a path" : "doctor");
  if (!context.report.ok()) return context.report;
  try {
    check_host(context);
    run_gpu_checks(context, extras);
    if (extras.directory) check_directory(context, *extras.directory);
  } catch (const Rendezvous::RankLost& lost) {
    context.add_findings({lost.finding});
  }
  return context.report;
}

}  // namespace ckpt::doctor
