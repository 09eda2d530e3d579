#include "base/strings.h"
#include "base/throw_error.h"
#include "checkpoint/adapters.h"
#include "checkpoint/restore_driver.h"
#include "checkpoint/train_state/calls.h"
#include "checkpoint/train_state/tensor_library.h"
#include "distributed/coordinator_scope.h"
#include "distributed/job_store.h"
#include "formats/format.h"
#include "state/names.h"

namespace ckpt {
namespace {

class EntryRestoreAdapter final : public RestoreAdapter {
 public:
  EntryRestoreAdapter(const Entry& root, Encoder& target, const Source& source)
      : root_(root), target_(target), source_(source), decoder_{target} {}

  // Without a TensorLibrary, no entry can receive a new tensor.
  void allocate_tensors(const RestorePlan& plan, const TensorReader& read) override {
    State tensors{.tree = {}, .tensors = {}, .streams = target_.state.streams};
    std::vector<TensorCopy> copies;
    for (const TensorAllocation& allocation : plan.changes.allocations) {
      if (!target_.library) break;
      const TensorInfo& saved = source_.tensor(allocation.saved);
      const Tensor* like = allocation.like >= 0 ? &target_.state.tensors[allocation.like] : nullptr;
      const bool sharded = like != nullptr && like->sharded;
      const Box box = sharded ? like->views[0].box : Box::from_shape(saved.shape);
      std::optional<View> view =
          target_.library->allocate_tensor(allocation, saved.dtype, box.shape, tensors.streams);
      if (!view) continue;
      view->box = box;
      const Node tensor = tensors.add({saved, {std::move(*view)}, sharded});
      copies.push_back({allocation.saved, tensor.number, allocation.name});
    }
    read(tensors, copies);
  }

  RestoreReport prepare_changes(const RestorePlan& plan) override {
    if (!plan.casts.empty() && !target_.library) {
      throw_error(ErrorCode::kMismatch,
                  "{} was saved with another dtype, and a raw buffer cannot be cast. "
                  "Use `ckpt convert --dtype` first.",
                  format_entry_name(plan.casts[0].name));
    }
    const Node& change = plan.changes.tree;
    if (root_.decode && change != Node::dict(tag::kUpdate)) root_.decode(change, decoder_, "");
    return {.restored = {}, .missing = {}, .unexpected = {}, .skipped = decoder_.skipped};
  }

  void roll_back() override { decoder_.changes.clear(); }

  void mark_written(std::span<const TensorCopy> copies) override {
    if (target_.library) target_.library->mark_written(copies);
  }

  // Converts on the host.
  View allocate_staging(Device /*device*/, int64_t byte_count) override {
    staging_.resize(byte_count);
    return View::make_dense(staging_.data(), Box::from_shape({byte_count}), 1);
  }

  void convert_regions(std::span<const CastRegion> regions) override {
    for (const CastRegion& region : regions) {
      const Tensor& tensor = target_.state.tensors[region.target];
      const View saved = View::make_dense(staging_.data() + region.staging_offset, region.box,
                                          region.saved_dtype.size);
      translate_errors([&] {
        target_.library->convert(saved, region.saved_dtype,
                                 tensor.views[region.view_index].slice(region.box),
                                 tensor.info.dtype);
      });
    }
  }

  RestoreReport apply_changes() override {
    for (const auto& change : decoder_.changes) translate_errors(change);
    return {};
  }

 private:
  static void translate_errors(const std::function<void()>& call) {
    try {
      call();
    } catch (const Error&) {
      throw;
    } catch (const std::exception& error) {
      throw_error(ErrorCode::kMismatch, "a target object rejected its saved state: {}.",
                  escape_string(error.what()));
    }
  }

  const Entry& root_;
  Encoder& target_;
  const Source& source_;
  Decoder decoder_;
  std::vector<std::byte> staging_;
};

}  // namespace

std::unique_ptr<Transport> make_transport(const Group& group, std::optional<bool> share_reads,
                                          Device local_device) {
  auto* store = dynamic_cast<JobStore*>(group.store);
  if (store == nullptr || group.size == 1) return nullptr;
  const std::optional<Device> from = choose_sending_device(
      share_reads, store->can_send_from(Device::host()),
      store->can_send_from(local_device) ? std::optional(local_device) : std::nullopt);
  return from ? store->transport(*from, group.timeout) : nullptr;
}

RestoreReport restore_state(const TrainState& state, const Path& path, const Group& group,
                            MatchOptions options, std::optional<bool> share_reads,
                            const std::function<void(const RestoreReport&)>& check,
                            Storage& storage) {
  const auto coordinator = create_coordinator(group, format_operation_name("restore", path));
  std::unique_ptr<Source> source;
  RestoreReport report = coordinator->run_or_abort([&] {
    const CancellationScope scope = make_cancellation_scope(*coordinator);
    wait_for_background_save();
    source = open_unrecorded(path, storage);
    const Entry root = state.entry();
    Encoder target(root, Encoder::Purpose::kRestore);
    if (const std::vector<Device> gpus = target.gpus(); !gpus.empty())
      options.local_device = gpus[0];
    const auto transport = make_transport(group, share_reads, options.local_device);
    EntryRestoreAdapter adapter(root, target, *source);
    const Sharing sharing{transport.get(), share_reads.value_or(false)};
    return run_restore({*source, target.state, std::move(options), sharing, check}, adapter,
                       *coordinator);
  });
  coordinator->finish();
  record_checkpoint_read(path, source->info());
  return report;
}

RestoreReport restore(const TrainState& state, const Path& path, const RestoreOptions& options) {
  return restore_state(state, path, options.group,
                       {.strict = options.strict,
                        .cast = options.cast,
                        .select = options.select,
                        .include = options.include,
                        .exclude = options.exclude,
                        .rename = options.rename,
                        .rename_regex = options.rename_regex,
                        .per_rank = options.per_rank},
                       options.share_reads);
}

}  // namespace ckpt
