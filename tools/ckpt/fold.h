#pragma once

#include <span>
#include <string>
#include <vector>

#include "entries.h"

namespace ckpt::cli {

/// Entries that are printed on one line. `name` has '*' where their names differ.
struct Row {
  std::string name;
  std::vector<size_t> entries;
};

/// Groups `entries` only as much as is needed to reach `max_row_count` rows: first names that
/// differ only in numbers, then entire subtrees, smallest first. Unrelated names stay separate, so
/// the result may have more rows.
std::vector<Row> fold_entries(std::span<const Entry> entries, size_t max_row_count);

}  // namespace ckpt::cli
