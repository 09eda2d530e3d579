#include "fold.h"

#include <algorithm>
#include <cctype>
#include <functional>
#include <map>
#include <unordered_map>

#include "output.h"

namespace ckpt::cli {
namespace {

// Replaces with '*' each number that is a complete name component, or every number if
// `match_all_numbers` is set.
std::string make_name_pattern(const std::string& name, bool match_all_numbers) {
  const auto is_boundary = [&](size_t offset) {
    return offset >= name.size() || name[offset] == '.' || name[offset] == '/';
  };
  std::string pattern;
  for (size_t offset = 0; offset < name.size();) {
    const size_t end = std::min(name.find_first_not_of("0123456789", offset), name.size());
    const bool is_wildcard =
        end > offset && (match_all_numbers || (is_boundary(offset - 1) && is_boundary(end)));
    const size_t length = std::max<size_t>(end - offset, 1);
    pattern += is_wildcard ? "*" : name.substr(offset, length);
    offset += length;
  }
  return pattern;
}

// Replaces the parameter name in optimizer state with '*': "optim/state/*/exp_avg".
std::string make_optimizer_state_pattern(const Entry& entry) {
  const size_t state = entry.name.rfind("state/");
  const size_t end = state == std::string::npos ? state : entry.name.find('/', state + 6);
  if (end == std::string::npos || entry.tensor == nullptr ||
      (entry.tensor->role != Role::kOptimizerState && entry.tensor->role != Role::kHostOnly)) {
    return entry.name;
  }
  return entry.name.substr(0, state + 6) + '*' + entry.name.substr(end);
}

// Entries share a row if `get_key` returns the same name pattern and attributes for them.
std::vector<Row> group_entries(
    std::span<const Entry> entries,
    const std::function<std::pair<std::string, std::string>(size_t)>& get_key) {
  std::vector<Row> rows;
  std::map<std::pair<std::string, std::string>, size_t> indices;
  for (size_t i = 0; i < entries.size(); ++i) {
    const auto [iterator, inserted] = indices.try_emplace(get_key(i), rows.size());
    if (inserted) rows.push_back({iterator->first.first, {}});
    rows[iterator->second].entries.push_back(i);
  }
  return rows;
}

/// The names under one prefix that ends in '.' or '/'.
struct Subtree {
  size_t prefix_length = 0;
  std::vector<size_t> rows;
  int64_t bytes = 0;
};

std::vector<Subtree> split_subtree(const Subtree& parent, const std::vector<Row>& rows,
                                   std::span<const Entry> entries) {
  std::vector<Subtree> subtrees;
  std::unordered_map<std::string_view, size_t> indices;
  for (const size_t row : parent.rows) {
    const std::string_view name = rows[row].name;
    const size_t end = name.find_first_of("./", parent.prefix_length);
    const size_t index =
        end == std::string::npos
            ? subtrees.size()
            : indices.try_emplace(name.substr(0, end + 1), subtrees.size()).first->second;
    if (index == subtrees.size()) subtrees.push_back({end + 1, {}});
    subtrees[index].rows.push_back(row);
    for (const size_t entry : rows[row].entries) subtrees[index].bytes += entries[entry].bytes;
  }
  return subtrees;
}

// Expands subtrees in order of decreasing bytes while the rows fit in `max_row_count`.
std::vector<Row> collapse_subtrees(const std::vector<Row>& rows, std::span<const Entry> entries,
                                   size_t max_row_count) {
  Subtree root;
  for (size_t i = 0; i < rows.size(); ++i) root.rows.push_back(i);
  std::multimap<int64_t, Subtree, std::greater<>> pending = {{0, std::move(root)}};
  std::map<size_t, Row> finished;  // Keyed by the index of the first row.
  while (!pending.empty()) {
    const Subtree subtree = std::move(pending.extract(pending.begin()).mapped());
    const size_t other_row_count = pending.size() + finished.size();
    if (subtree.rows.size() > 1) {
      std::vector<Subtree> children = split_subtree(subtree, rows, entries);
      if (other_row_count == 0 || children.size() == 1 ||
          other_row_count + children.size() <= max_row_count) {
        for (Subtree& next : children) pending.emplace(next.bytes, std::move(next));
        continue;
      }
    }
    Row& row = finished[subtree.rows[0]];
    row.name = rows[subtree.rows[0]].name;
    if (subtree.rows.size() > 1) row.name = row.name.substr(0, subtree.prefix_length) + '*';
    for (const size_t i : subtree.rows) {
      row.entries.insert(row.entries.end(), rows[i].entries.begin(), rows[i].entries.end());
    }
  }
  std::vector<Row> result;
  result.reserve(finished.size());
  for (auto& [first, row] : finished) result.push_back(std::move(row));
  return result;
}

}  // namespace

std::vector<Row> fold_entries(std::span<const Entry> entries, size_t max_row_count) {
  // Level 0 folds nothing. Level 1 folds numbered tensors of equal type and devices, level 2 also
  // optimizer state across parameters, and level 3 all names that differ only in digits.
  std::vector<Row> rows;
  for (int level = entries.size() > max_row_count ? 1 : 0; level <= 3; ++level) {
    rows = group_entries(entries, [&](size_t i) -> std::pair<std::string, std::string> {
      const Entry& entry = entries[i];
      const bool is_tensor = entry.tensor != nullptr;
      if (level == 3) {
        return {make_name_pattern(make_optimizer_state_pattern(entry), true),
                is_tensor ? "tensor" : ""};
      }
      if (level == 0 || !is_tensor || !entry.tied_to.empty()) {
        return {entry.name, std::to_string(i)};
      }
      if (level == 2 && make_optimizer_state_pattern(entry) != entry.name) {
        return {make_optimizer_state_pattern(entry), {}};
      }
      return {make_name_pattern(entry.name, false), format_tensor_type(*entry.tensor) +
                                                        format_devices(entry.devices) +
                                                        (entry.per_rank ? "r" : "")};
    });
    if (rows.size() <= max_row_count) return rows;
  }
  return collapse_subtrees(rows, entries, max_row_count);
}

}  // namespace ckpt::cli
