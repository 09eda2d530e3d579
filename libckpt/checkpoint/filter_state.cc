#include "checkpoint/filter_state.h"

#include <fmt/ranges.h>

#include <utility>

#include "base/caller.h"
#include "base/throw_error.h"
#include "checkpoint/convert/edited_source.h"
#include "checkpoint/convert/state_source.h"
#include "state/annotate.h"

namespace ckpt {

GlobUsage filter_state(State& state, const NameFilter& filter) {
  if (filter.empty()) return {};
  annotate(state);  // Gives optimizer state its saved names.
  StateSource source(state);
  const std::vector<NamedTensor> tensors = list_tensors(source);
  const MatchOptions options{.include = filter.include, .exclude = filter.exclude};
  NameRules rules(options);
  state.tree = edit_names(std::move(state.tree), rules, tensors);

  std::vector<bool> is_referenced(state.tensors.size());
  for_each_node(Kind::kTensor, state.tree,
                [&](const Node& leaf) { is_referenced[leaf.number] = true; });
  for (size_t id = 0; id < is_referenced.size(); ++id) {
    if (!is_referenced[id]) state.tensors[id].views.clear();
  }
  return rules.get_glob_usage();
}

void check_filter_on_all_ranks(const NameFilter& filter, const GlobUsage& usage,
                               Coordinator& coordinator) {
  if (filter.empty()) return;
  // A message is the globs, followed by one byte of `usage` for each.
  const std::string globs = fmt::format("{} {}", filter.include, filter.exclude);
  std::string message = globs;
  for (const bool is_used : usage) message += static_cast<char>(is_used);
  coordinator.exchange(message, [&](const std::vector<std::string>& messages) {
    GlobUsage combined = usage;
    for (size_t rank = 0; rank < messages.size(); ++rank) {
      if (messages[rank].size() != message.size() || !messages[rank].starts_with(globs)) {
        throw_error(
            ErrorCode::kMismatch,
            "ranks 0 and {} passed different globs in {} or {}. Pass the same on all ranks.", rank,
            format_option("include"), format_option("exclude"));
      }
      for (size_t index = 0; index < combined.size(); ++index) {
        if (messages[rank][globs.size() + index] != 0) combined[index] = true;
      }
    }
    check_globs_used(filter, combined);
    return std::vector<std::string>(1);
  });
}

}  // namespace ckpt
