#include "formats/native/block_encoder.h"

#include <algorithm>
#include <cstring>

#include "base/parallel.h"
#include "formats/ranges.h"
#include "transfer/limits.h"
#include "transfer/request_writer.h"

namespace ckpt {

BlockEncoder::BlockEncoder(PartPlan& plan, const Streams& streams,
                           const ProgressCallback& on_progress, Source* source)
    : plan_(plan), streams_(streams), on_progress_(on_progress), source_(source) {
  for (const View& view : plan.views) devices_.insert(view.device);
}

bool BlockEncoder::is_batched(const PartPlan::Block& block) const {
  return source_ != nullptr || plan_.views[block.view].device.is_gpu();
}

void BlockEncoder::gather_batched_blocks(const BlockSpan& span, TransferWorker& worker) {
  std::vector<Read> reads;
  for (size_t first = 0, next = 1; first < span.blocks.size(); first = next++) {
    PartPlan::Block range = span.blocks[first];
    if (!is_batched(range)) continue;
    // Consecutive blocks of one view are merged into one copy.
    for (; next < span.blocks.size() && span.blocks[next].view == range.view &&
           span.blocks[next].begin == range.begin + range.size &&
           span.offsets[next] == span.offsets[first] + range.size;
         ++next) {
      range.size += span.blocks[next].size;
    }
    const View& view = plan_.views[range.view];
    std::byte* bytes = worker.buffer() + span.offsets[first];
    if (source_ == nullptr) {
      worker.gather(view, range.begin, range.size, bytes);
      continue;
    }
    add_range_reads(plan_.view_tensors[range.view], view.box, view.element_size,
                    range.begin / view.element_size, (range.begin + range.size) / view.element_size,
                    bytes, {}, reads);
  }
  if (source_ != nullptr) source_->read(reads, {});
  worker.wait();
}

// Digests are computed from the buffer, so they match the file even if a tensor is being modified.
std::span<std::byte> BlockEncoder::encode_span(const BlockSpan& span, TransferWorker& worker) {
  gather_batched_blocks(span, worker);
  std::byte* buffer = worker.buffer();
  int64_t end = 0;
  for (size_t i = 0; i < span.blocks.size(); ++i) {
    const PartPlan::Block& block = span.blocks[i];
    const View& view = plan_.views[block.view];
    int64_t offset = span.offsets[i];
    std::byte* bytes = buffer + offset;
    // A host block is copied only now, so that it is still in the CPU cache for its digest.
    if (!is_batched(block)) worker.gather(view, block.begin, block.size, bytes);
    size_t size = block.size;
    if (plan_.codec == Codec::kPlanes) {
      std::byte* compressed = worker.get_scratch_buffer();
      const size_t compressed_size = compress_planes({bytes, size}, view.element_size, compressed,
                                                     compressed + kMaxBlockBytes);
      if (compressed_size > 0) size = compressed_size;
      offset = end;
      std::memmove(buffer + offset, compressed_size > 0 ? compressed : bytes, size);
    }
    std::fill(buffer + end, buffer + offset, std::byte{0});
    plan_.extent(block) = {offset, static_cast<uint32_t>(size), 0,
                           compute_digest(buffer + offset, size)};
    end = offset + static_cast<int64_t>(size);
  }
  std::fill(buffer + end, buffer + align_up(end), std::byte{0});
  return {buffer, static_cast<size_t>(align_up(end))};
}

std::vector<int64_t> BlockEncoder::write_blocks(Blocks blocks, std::span<const PartFile> files) {
  const StorageLimits limits = files[0].file->get_limits();
  const std::vector<BlockSpan> spans = split_into_spans(blocks, choose_buffer_bytes(limits));
  WriteRequests requests{.is_compressed = plan_.codec != Codec::kNone, .devices = devices_};
  for (const PartFile& file : files) requests.files.push_back(file.file.get());
  for (const BlockSpan& span : spans) requests.sizes.push_back(span.size);
  requests.limits = source_ != nullptr
                        ? choose_copy_worker_limits(limits)
                        : choose_worker_limits(limits, spans.size(), requests.is_compressed);
  requests.fill = [&](size_t index, TransferWorker& worker) {
    return encode_span(spans[index], worker);
  };
  requests.before_write = [&](size_t index, int64_t file_offset, std::span<std::byte> /*bytes*/) {
    for (const PartPlan::Block& block : spans[index].blocks) {
      plan_.extent(block).offset += file_offset;
      plan_.extent(block).part = files[index % files.size()].part;
    }
  };
  return write_requests(requests, streams_, on_progress_);
}

void BlockEncoder::compute_digests(
    Blocks blocks, const std::function<void(Blocks, TransferWorker&)>& on_digested) {
  const auto is_stored_unchanged = [&](const PartPlan::Block& block) {
    return plan_.codec == Codec::kNone && source_ == nullptr &&
           is_contiguous_host_view(plan_.views[block.view]);
  };
  const std::vector<BlockSpan> spans = split_into_spans(blocks, StagingBuffer::kBytes);
  const auto run_task = [&](size_t index, TransferWorker& worker) {
    const BlockSpan& span = spans[index];
    if (std::ranges::all_of(span.blocks, is_stored_unchanged)) {
      for (const PartPlan::Block& block : span.blocks) {
        const std::byte* bytes = plan_.views[block.view].data + block.begin;
        plan_.extent(block) = {0, static_cast<uint32_t>(block.size), 0,
                               compute_digest(bytes, block.size)};
      }
    } else {
      encode_span(span, worker);
    }
    on_digested(span.blocks, worker);
    add_progress(span.size);
  };
  run_transfers(spans.size(), devices_, streams_, on_progress_, run_task,
                {.uses_second_buffer = plan_.codec != Codec::kNone});
}

}  // namespace ckpt
