#include "filtered_sources.h"

#include "checkpoint/convert/edited_source.h"
#include "ckpt/formats/open.h"

namespace ckpt::cli {

FilteredSources::FilteredSources(const std::vector<Path>& paths, const NameFilter& filter) {
  for (const Path& path : paths) unfiltered_.push_back(open(path));
  if (filter.empty()) return;
  const Edits edits{.names = {.include = filter.include, .exclude = filter.exclude}};
  GlobUsage combined(filter.include.size() + filter.exclude.size());
  for (const std::unique_ptr<Source>& source : unfiltered_) {
    GlobUsage usage;
    filtered_.push_back(std::make_unique<EditedSource>(*source, edits, &usage));
    for (size_t index = 0; index < usage.size(); ++index) {
      if (usage[index]) combined[index] = true;
    }
  }
  check_globs_used(filter, combined);
}

}  // namespace ckpt::cli
