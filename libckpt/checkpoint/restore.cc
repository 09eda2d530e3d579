#include "checkpoint/restore.h"

#include <messages_generated.h>

#include <algorithm>
#include <set>

#include "base/caller.h"
#include "base/host.h"
#include "base/huge_pages.h"
#include "base/strings.h"
#include "base/throw_error.h"
#include "checkpoint/overlaps.h"
#include "checkpoint/ring_exchange.h"
#include "device/transfer_worker.h"
#include "planning/index/tables.h"
#include "state/names.h"

namespace ckpt {
namespace {

using Messages = std::vector<std::string>;
using Names = std::vector<std::string>;

Names read_names(const Tables<flatbuffers::String>& strings) {
  Names names;
  for (const flatbuffers::String* name : strings) names.push_back(name->str());
  return names;
}

// Compares in batches to bound memory use.
bool are_equal(Source& source, const TensorCopy& a, const TensorCopy& b) {
  constexpr int64_t kBatchBytes = 16 << 20;
  const TensorInfo& info = source.tensor(a.saved);
  if (info.dtype != source.tensor(b.saved).dtype) return false;
  const int64_t step = kBatchBytes / info.dtype.size;
  const int64_t elements = count_elements(info.shape);
  for (int64_t begin = 0; begin < elements; begin += step) {
    for (const Box& box :
         split_range(Box::from_shape(info.shape), begin, std::min(begin + step, elements))) {
      std::string first(count_elements(box.shape) * info.dtype.size, '\0');
      std::string second = first;
      const std::vector<Read> reads = {
          {a.saved, View::make_dense(first.data(), box, info.dtype.size), a.name},
          {b.saved, View::make_dense(second.data(), box, info.dtype.size), b.name}};
      source.read(reads, {});
      if (first != second) return false;
    }
  }
  return true;
}

void check_tied_targets(Source& source, const RestorePlan& plan) {
  for (const auto& [a, b] : plan.must_be_equal) {
    if (are_equal(source, a, b)) continue;
    throw_error(
        ErrorCode::kMismatch,
        "{} and {} are one tensor in the target state, but were saved with different values. "
        "Untie them, or exclude one.",
        format_entry_name(a.name), format_entry_name(b.name));
  }
}

// Returns true if `plan` restores nothing, or only non-tensor values for a target with parameters.
bool matched_nothing(const State& target, const RestorePlan& plan) {
  if (plan.report.restored.empty()) {
    return !plan.report.missing.empty() || (plan.used.empty() && plan.consumed.empty());
  }
  const bool has_parameters = std::ranges::any_of(
      target.tensors, [](const Tensor& tensor) { return tensor.info.role == Role::kParameter; });
  return has_parameters && !plan.report.missing.empty() && plan.copies.empty() &&
         plan.casts.empty() && plan.changes.allocations.empty();
}

// `host` is nullopt if this rank has no Transport.
std::string encode_match_summary(const SourceInfo& source, const State& target,
                                 const RestorePlan& plan, const std::optional<std::string>& host) {
  Builder builder;
  const auto id = builder.CreateString(source.id);
  const auto unexpected = builder.CreateVectorOfStrings(plan.report.unexpected);
  const auto host_id = host ? builder.CreateString(*host) : 0;
  return finish_buffer(builder, fb::CreateMatchSummary(builder, id, matched_nothing(target, plan),
                                                       unexpected, host_id));
}

// Runs on rank 0. Combines the MatchSummary of each rank into a MatchDecision.
std::string combine_match_summaries(const SourceInfo& source, const Messages& messages,
                                    bool always_share) {
  std::set<std::string> unexpected;
  std::set<std::string_view> hosts;
  bool all_have_transport = true;
  bool all_matched_nothing = true;
  for (size_t rank = 0; rank < messages.size(); ++rank) {
    const auto& summary = get_verified_root<fb::MatchSummary>(messages[rank]);
    if (summary.checkpoint_id()->string_view() != source.id) {
      throw_error(
          ErrorCode::kChanged,
          "ranks 0 and {} found different checkpoints at {}. It was overwritten meanwhile, or the "
          "path is on a local disk of each host.",
          rank, quote_string(source.path));
    }
    if (summary.host() != nullptr) hosts.insert(summary.host()->string_view());
    all_have_transport &= summary.host() != nullptr;
    all_matched_nothing &= summary.matched_nothing();
    unexpected.insert_range(read_names(*summary.unexpected()));
  }
  if (all_matched_nothing) {
    throw_error(
        ErrorCode::kMismatch,
        "nothing in the state matches {}. `ckpt inspect` lists its names; pass {} or {} to match "
        "them.",
        quote_string(source.path), format_option("select"), format_option("rename"));
  }
  Builder builder;
  const auto names = builder.CreateVectorOfStrings(Names(unexpected.begin(), unexpected.end()));
  const bool use_transport = all_have_transport && (always_share || hosts.size() > 1);
  return finish_buffer(builder, fb::CreateMatchDecision(builder, names, use_transport));
}

std::string encode_name_usage(const std::vector<uint8_t>& is_used) {
  Builder builder;
  return finish_buffer(builder, fb::CreateNameUsageDirect(builder, &is_used));
}

std::vector<uint8_t> decode_name_usage(std::string_view bytes) {
  return read_numbers(get_verified_root<fb::NameUsage>(bytes).is_used());
}

// Collective. Returns the `candidates` for which no rank used the name or an ancestor of it.
Names find_unused_names(const Names& candidates, const Names& used_names,
                        Coordinator& coordinator) {
  const std::set<std::string_view> used(used_names.begin(), used_names.end());
  std::vector<uint8_t> is_used;
  for (std::string_view name : candidates) {
    while (!used.contains(name) && name.contains('/')) name = name.substr(0, name.rfind('/'));
    is_used.push_back(used.contains(name) ? 1 : 0);
  }
  is_used = decode_name_usage(
      coordinator.exchange(encode_name_usage(is_used), [&](const Messages& messages) {
        for (const std::string& message : messages) {
          std::ranges::transform(is_used, decode_name_usage(message), is_used.begin(),
                                 std::bit_or<uint8_t>());
        }
        return Messages{encode_name_usage(is_used)};
      }));
  Names unused;
  for (size_t i = 0; i < is_used.size(); ++i) {
    if (is_used[i] == 0) unused.push_back(candidates[i]);
  }
  return unused;
}

}  // namespace

Restore::Restore(Source& source, const State& target, const MatchOptions& options,
                 Coordinator& coordinator, const Sharing& sharing)
    : source_(source),
      target_(target),
      coordinator_(coordinator),
      plan_(plan_restore(source, target, options, coordinator.rank(), coordinator.size())) {
  if (options.strict && !plan_.report.missing.empty())
    check_report_complete(plan_.report, source.info());
  std::optional<std::string> host;
  if (sharing.transport != nullptr && coordinator.size() > 1)
    host = sharing.host.or_else([] { return std::optional(get_host_id()); });
  const std::string reply = coordinator.exchange(
      encode_match_summary(source.info(), target, plan_, host), [&](const Messages& messages) {
        return Messages{combine_match_summaries(source.info(), messages, sharing.always)};
      });
  const auto& decision = get_verified_root<fb::MatchDecision>(reply);
  Names& unexpected = plan_.report.unexpected;
  const Names candidates = read_names(*decision.unexpected());
  if (!candidates.empty()) unexpected = find_unused_names(candidates, plan_.used, coordinator);
  // Only names that no rank uses go to load hooks. The others may be another pipeline stage's.
  std::set<std::string> hook_inputs;
  for (const std::string& name : plan_.hook_candidates) {
    if (std::ranges::binary_search(unexpected, name)) hook_inputs.insert(name);
  }
  if (!hook_inputs.empty()) {
    Names unused = std::move(unexpected);
    plan_ =
        plan_restore(source, target, options, coordinator.rank(), coordinator.size(), hook_inputs);
    unexpected = std::move(unused);
  }
  if (!unexpected.empty()) unexpected = find_unused_names(unexpected, plan_.used, coordinator);
  if (options.strict) check_report_complete(plan_.report, source.info());
  check_tied_targets(source, plan_);
  check_overlapping_targets(source, target, plan_, coordinator.make_progress_callback());
  if (decision.use_transport() && host) {
    peers_ = std::make_unique<RingExchange>(coordinator, *sharing.transport, *host, sharing.always);
  }
}

void Restore::read(const State& targets, std::span<const TensorCopy> copies, bool collective) {
  source_.read(make_reads(targets, copies),
               {targets.streams, coordinator_.make_progress_callback(), coordinator_.size() > 1,
                collective ? peers_.get() : nullptr});
}

void Restore::fill_in_place(const std::function<void()>& on_commit) {
  coordinator_.barrier();
  if (on_commit) on_commit();
  try {
    read(target_, plan_.copies, /*collective=*/true);
  } catch (const Error& error) {
    throw make_partly_overwritten_error(error);
  }
}

std::vector<Read> make_reads(const State& targets, std::span<const TensorCopy> copies) {
  std::vector<Read> reads;
  reads.reserve(copies.size());
  int remaining_madvise_count = 4096;  // Each call splits a mapping, and their number is limited.
  for (const TensorCopy& copy : copies) {
    const Tensor& tensor = targets.tensors.at(copy.target);
    for (const View& view : tensor.views) {
      if (remaining_madvise_count > 0 && is_contiguous_host_view(view) &&
          advise_huge_pages(view.data, view.bytes()))
        --remaining_madvise_count;
      reads.push_back({copy.saved, view, copy.name, !tensor.sharded || tensor.replicated});
    }
  }
  return reads;
}

void check_report_complete(const RestoreReport& report, const SourceInfo& source) {
  const std::string skip_options =
      format_option("exclude") + " or " + format_option("strict", "False", "false");
  if (!report.missing.empty()) {
    throw_error(
        ErrorCode::kMismatch,
        "{} is missing {}.{} Pass {} or {} if the names have changed, or {} to continue without "
        "them.",
        quote_string(source.path), format_names(report.missing),
        report.unexpected.empty()
            ? ""
            : fmt::format(" It has {}, which the state lacks.", format_names(report.unexpected)),
        format_option("rename"), format_option("select"), skip_options);
  }
  if (report.unexpected.empty()) return;
  throw_error(ErrorCode::kMismatch, "{} has {}, which the state lacks. Pass {} to skip them.",
              quote_string(source.path), format_names(report.unexpected), skip_options);
}

Error make_partly_overwritten_error(const Error& error) {
  constexpr std::string_view kWarning =
      " The state is partly overwritten: restore a complete checkpoint before using it.";
  const std::string message = error.what();
  return {error.code(), message.ends_with(kWarning) ? message : message + std::string(kWarning)};
}

}  // namespace ckpt
