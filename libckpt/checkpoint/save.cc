#include "ckpt/checkpoint/save.h"

#include <utility>

#include "base/strings.h"
#include "base/throw_error.h"
#include "checkpoint/background_job.h"
#include "checkpoint/save_rounds.h"

namespace ckpt {

std::string format_operation_name(std::string_view verb, const Path& path) {
  Path resolved = path;
  try {
    resolved = resolve_path(path);
  } catch (const Error&) {  // The operation reports the error on all ranks.
  }
  return fmt::format("{} of {}", verb, quote_string(resolved.native()));
}

void save(State state, const Path& path, Coordinator& coordinator, const NativeSaveOptions& options,
          Storage& storage) {
  coordinator.run_or_abort(PendingSave::Job::wait_and_rethrow_current);
  run_save(std::move(state), path, coordinator, options, storage);
}

}  // namespace ckpt
