#include "checkpoint/convert/edited_source.h"

#include <set>
#include <unordered_map>

#include "base/parallel.h"
#include "base/strings.h"
#include "base/throw_error.h"
#include "checkpoint/convert/uncast_tensors.h"
#include "device/transfer_worker.h"
#include "formats/ranges.h"
#include "formats/rank_buffers.h"
#include "state/names.h"
#include "state/training_directory.h"
#include "tensor/cast.h"

namespace ckpt {
namespace {

// One half of a worker's buffer holds the stored elements, and the other half their casts.
constexpr int64_t kHalfBytes = StagingBuffer::kBytes / 2;

Node inline_rank_values(Source& source, const Node& node) {
  Node copy = node.copy_without_children();
  if (node.kind == Kind::kByRank) {
    copy.number = 0;
    for (int rank = 0; rank < source.rank_count(node); ++rank) {
      const Node* value = source.rank_value(node, rank, "per-rank values");
      copy.children.push_back(value != nullptr ? inline_rank_values(source, *value) : kNoValue);
    }
    return copy;
  }
  copy.children.reserve(node.children.size());
  for (const Node& child : node.children) {
    copy.children.push_back(inline_rank_values(source, child));
  }
  return copy;
}

}  // namespace

EditedSource::EditedSource(Source& base, const Edits& edits, GlobUsage* glob_usage) : base_(base) {
  // A corrupt per-rank value throws below, and a failed entry does unless the edits remove it.
  const std::vector<NamedTensor> named_tensors =
      list_tensors(base, [](const std::string& /*name*/, const Error& /*error*/) {});
  tree_ = inline_rank_values(base, base.tree());
  // Before the edits, which may remove the keys that identify optimizer state.
  const std::set<TensorId> uncast =
      edits.dtype ? find_uncast_tensors(base, tree_) : std::set<TensorId>();
  if (edits.drops_rank_buffers) drop_rank_buffers(base, tree_);
  NameRules rules(edits.names);
  tree_ = edit_names(std::move(tree_), rules, named_tensors);
  if (glob_usage != nullptr) {
    *glob_usage = rules.get_glob_usage();
  } else {
    rules.check_all_used();
  }
  if (edits.drops_tied_names) drop_tied_names(tree_);
  for_each_node(Kind::kRecord, tree_, check_entry);

  std::unordered_map<TensorId, TensorId> ids;
  for_each_node(Kind::kTensor, tree_, [&](Node& leaf) {
    const auto [entry, is_new] = ids.try_emplace(leaf.number, tensors_.size());
    if (is_new) {
      TensorInfo& info =
          tensors_.emplace_back(EditedTensor{leaf.number, base.tensor(leaf.number)}).info;
      if (edits.devices.contains(leaf.number)) info.devices = {edits.devices.at(leaf.number)};
      if (edits.dtype && is_floating(info.dtype) && !uncast.contains(leaf.number)) {
        info.dtype = *edits.dtype;
      }
    }
    leaf.number = entry->second;
  });
  for (const NamedTensor& tensor : named_tensors) {
    if (const auto id = ids.extract(tensor.id)) tensors_[id.mapped()].name = tensor.name;
  }
}

void EditedSource::read(std::span<const Read> reads, const ReadOptions& options) {
  std::vector<Read> uncast_reads;
  std::vector<const Read*> casts;
  for (const Read& read : reads) {
    const EditedTensor& edited = tensors_.at(read.tensor);
    if (edited.info.dtype == base_.tensor(edited.base).dtype) {
      uncast_reads.push_back({edited.base, read.into, edited.name});
    } else {
      check_read(read, edited.info);
      casts.push_back(&read);
    }
  }
  if (!uncast_reads.empty()) base_.read(uncast_reads, options);
  if (!casts.empty()) read_cast(casts, options);
}

void EditedSource::read_cast(std::span<const Read* const> reads, const ReadOptions& options) {
  constexpr int64_t kTaskElementCount = kHalfBytes / sizeof(double);
  std::vector<std::pair<const Read*, int64_t>> tasks;
  std::set<Device> devices;
  for (const Read* read : reads) {
    devices.insert(read->into.device);
    for (int64_t begin = 0; begin < count_elements(read->into.box.shape);
         begin += kTaskElementCount) {
      tasks.emplace_back(read, begin);
    }
  }
  const auto run_task = [&](size_t task, TransferWorker& worker) {
    const auto [read, begin] = tasks[task];
    const View& into = read->into;
    const auto& [id, info, name] = tensors_[read->tensor];
    const DType& stored_dtype = base_.tensor(id).dtype;
    const int64_t count = std::min(kTaskElementCount, count_elements(into.box.shape) - begin);
    read_elements(base_, id, into.box, begin, begin + count, worker.buffer(), name);
    if (!cast(stored_dtype, worker.buffer(), info.dtype, worker.buffer() + kHalfBytes, count)) {
      throw_error(
          ErrorCode::kInvalid,
          "cannot cast {} to {}: it has finite values that would become infinite. Choose a dtype "
          "with a wider range, or {}.",
          format_entry_name(name), info.dtype.name, get_exclude_hint());
    }
    worker.scatter(worker.buffer() + kHalfBytes, into.box, begin * info.dtype.size,
                   count * info.dtype.size, into);
    add_progress(count * info.dtype.size);
  };
  run_transfers(tasks.size(), devices, options.streams, options.on_progress, run_task,
                {.uses_second_buffer = true});
}

}  // namespace ckpt
