#include "planning/restore/account.h"

#include <unordered_set>

#include "base/caller.h"
#include "base/throw_error.h"
#include "state/names.h"

namespace ckpt {
namespace {

using NameSet = std::unordered_set<std::string_view>;

void check_subtree(const Node& saved, const std::string& name, const NameSet& accounted,
                   Extractor& extractor) {
  if (accounted.contains(name)) return;
  const Node* content = extractor.unwrap(saved, name);
  if (content == nullptr) return;  // Only other ranks saved it.
  if (const Node* members = get_named_members(*content)) content = members;
  if (content->kind != Kind::kDict && content->kind != Kind::kList) throw_unaccounted(name);
  for (const Child& child : list_named_children(*content, name)) {
    check_subtree(*child.value, child.name, accounted, extractor);
  }
}

}  // namespace

void check_saved_leaves(const Node& saved, const RestorePlan& plan, Extractor& extractor) {
  NameSet accounted(plan.used.size() + plan.report.skipped.size());
  for (const auto* names :
       {&plan.used, &plan.consumed, &plan.report.skipped, &plan.report.unexpected}) {
    accounted.insert(names->begin(), names->end());
  }
  check_subtree(saved, "", accounted, extractor);
}

void throw_unaccounted(const std::string& name) {
  throw_error(ErrorCode::kMismatch,
              "{} would be neither restored nor reported, so nothing was changed. Pass {} to skip "
              "it, and report this as a bug in libckpt.",
              format_entry_name(name), format_option("exclude"));
}

}  // namespace ckpt
