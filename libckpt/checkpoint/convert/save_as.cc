#include "checkpoint/convert/save_as.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "base/caller.h"
#include "base/strings.h"
#include "base/throw_error.h"
#include "checkpoint/background_job.h"
#include "checkpoint/convert/edited_source.h"
#include "checkpoint/convert/state_source.h"
#include "checkpoint/export/export_safetensors.h"
#include "checkpoint/filter_state.h"
#include "checkpoint/save_leader.h"
#include "ckpt/checkpoint/save.h"
#include "ckpt/formats/convert.h"
#include "ckpt/formats/open.h"
#include "distributed/coordinator_scope.h"
#include "formats/replacement.h"
#include "state/annotate.h"

namespace ckpt {
namespace {

// Converts the per-rank values of a single rank's state to the nodes that a save stores.
void mark_per_rank_values(Node& node) {
  if (node.is_object(tag::kPerRank)) {
    node = {Kind::kByRank, 0, {}, std::move(node.children)};
  } else if (node.is_object(tag::kRng)) {
    node = {Kind::kByRank, 0, {}, {node}};
  } else {
    for (Node& child : node.children) mark_per_rank_values(child);
  }
}

/// Runs a nested operation in the rounds of `outer`, without deciding or ending that.
class NestedCoordinator final : public Coordinator {
 public:
  explicit NestedCoordinator(Coordinator& outer) : outer_(outer) {}

  [[nodiscard]] int rank() const override { return outer_.rank(); }
  [[nodiscard]] int size() const override { return outer_.size(); }
  [[nodiscard]] Seconds timeout() const override { return outer_.timeout(); }
  std::string exchange(std::string message, const Decide& decide) override {
    return outer_.exchange(std::move(message), decide);
  }
  void claim_outcome() override {}
  void on_progress(int64_t byte_count) override { outer_.on_progress(byte_count); }
  void fail(const Error& error) noexcept override { outer_.fail(error); }
  void log(const std::string& message) override { outer_.log(message); }
  void finish() override {}

 private:
  Coordinator& outer_;
};

void validate_save_options(const FormatSaveOptions& options) {
  const auto require = [&](bool is_valid, const std::string& option, std::string_view formats) {
    if (is_valid) return;
    throw_error(ErrorCode::kInvalid, "{} is for {}, not {}.", option, formats,
                quote_string(options.format));
  };
  const bool is_native = options.format == kNativeFormat;
  const std::string shard_option =
      format_option(select_for_caller({.cpp = "max_shard_bytes", .python = "max_shard_size"}));
  require(!options.compress || is_native, format_option("compress", "True", "true"),
          "the format \"ckpt\"");
  require(!options.drop_tied || !is_native, format_option("drop_tied", "True", "true"),
          "external formats");
  require(options.max_shard_bytes == 0 || options.format == "safetensors", shard_option,
          "the format \"safetensors\"");
  if (options.max_shard_bytes < 0) {
    throw_error(ErrorCode::kInvalid, "{} is {}, but must not be negative.", shard_option,
                options.max_shard_bytes);
  }
}

// Writes all files on rank 0, which alone has `transaction`. A sharded state, or that of several
// ranks, first goes to a temporary native checkpoint.
void write_on_first_rank(State state, bool is_unsharded, const FormatSaveOptions& options,
                         WriteTransaction* transaction, Coordinator& coordinator,
                         Storage& storage) {
  const auto write_files = [&](Source& source) {
    EditedSource edited(source, {.drops_tied_names = options.drop_tied});
    find_output_format(options.format)
        .write(edited, *transaction,
               {options.max_shard_bytes, coordinator.make_progress_callback()});
  };
  if (is_unsharded) {
    mark_per_rank_values(state.tree);
    StateSource source(state);
    return write_files(source);
  }
  const Path temporary_path = coordinator.exchange({}, [&](const auto& /*messages*/) {
    return std::vector<std::string>{transaction->create_scratch_directory(/*is_local=*/false) /
                                    "state"};
  });
  NestedCoordinator nested(coordinator);
  save(std::move(state), temporary_path, nested, {}, storage);
  if (transaction != nullptr) write_files(*open(temporary_path, storage));
}

void save_external(State state, const Path& path, const FormatSaveOptions& options,
                   Coordinator& coordinator, Storage& storage) {
  // Destroyed after the abort, so that the other ranks stop writing before their files are deleted.
  std::unique_ptr<WriteTransaction> transaction;
  coordinator.run_or_abort([&] {
    const CancellationScope scope = make_cancellation_scope(coordinator);
    PendingSave::Job::wait_and_rethrow_current();
    find_output_format(options.format);
    const bool is_safetensors = options.format == "safetensors";
    coordinator.exchange(options.format, [&](const std::vector<std::string>& formats) {
      if (std::ranges::count(formats, options.format) != coordinator.size()) {
        throw Error(ErrorCode::kMismatch,
                    "the ranks save in different formats. Give all ranks the same format.");
      }
      transaction =
          begin_output(storage, path, options.format,
                       is_safetensors ? ReplacePolicy::kModelWeights : ReplacePolicy::kCheckpoint,
                       /*is_sharded=*/options.max_shard_bytes > 0 || !path.has_filename());
      return std::vector<std::string>(1);
    });
    annotate(state);
    const bool is_unsharded =
        coordinator.size() == 1 && std::ranges::none_of(state.tensors, &Tensor::sharded);
    if (is_unsharded || !is_safetensors ||
        !try_export_safetensors(state, path, options, transaction.get(), coordinator, storage)) {
      write_on_first_rank(std::move(state), is_unsharded, options, transaction.get(), coordinator,
                          storage);
    }
    coordinator.exchange({}, [&](const std::vector<std::string>& /*messages*/) {
      commit_save(storage, *transaction, coordinator);
      return std::vector<std::string>(1);
    });
  });
  coordinator.finish();
}

}  // namespace

void save_in_format(State state, const Path& path, const FormatSaveOptions& options,
                    Coordinator& coordinator, Storage& storage) {
  coordinator.run_or_abort([&] {
    validate_save_options(options);
    if (options.filter.empty()) return;
    PendingSave::Job::wait_and_rethrow_current();
    check_filter_on_all_ranks(options.filter, filter_state(state, options.filter), coordinator);
  });
  if (options.format == kNativeFormat) {
    return save(std::move(state), path, coordinator, {.compress = options.compress}, storage);
  }
  save_external(std::move(state), path, options, coordinator, storage);
}

void save_as(State state, const Path& path, const std::string& format, Coordinator& coordinator,
             Storage& storage) {
  save_external(std::move(state), path, {.format = format}, coordinator, storage);
}

}  // namespace ckpt
