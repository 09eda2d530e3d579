#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "base/strings.h"
#include "commands.h"
#include "entries.h"
#include "filtered_sources.h"
#include "fold.h"
#include "output.h"
#include "stats.h"
#include "warnings.h"

namespace ckpt::cli {
namespace {

constexpr std::array kRoleNames = {"plain", "parameter", "buffer", "moment", "host_kept"};

Json value_to_json(const Node& value) {
  const auto number = std::bit_cast<double>(value.number);
  if (value.kind == Kind::kNone) return nullptr;
  if (value.kind == Kind::kBool) return value.number != 0;
  if (value.kind == Kind::kInt) return value.number;
  if (value.kind == Kind::kFloat && std::isfinite(number)) return number;
  return value.kind == Kind::kString ? value.text : format_value(value);
}

Json stats_to_json(const std::optional<Stats>& stats) {
  if (!stats) return nullptr;
  const auto value_or_null = [&](double value) {
    return stats->finite_count > 0 ? Json(value) : Json();
  };
  return {{"min", value_or_null(stats->min)},
          {"max", value_or_null(stats->max)},
          {"mean", value_or_null(stats->mean())},
          {"nan", stats->nan_count},
          {"inf", stats->inf_count}};
}

struct InspectReport {
  const SourceInfo& info;
  std::vector<Entry> entries;
  std::vector<std::optional<Stats>> stats{};  // Parallel to `entries`; empty without --stats.
  std::vector<Warning> warnings{};
  int64_t tensor_bytes = 0;
};

void print_as_json(const InspectReport& report) {
  const auto& [info, entries, stats, warnings, tensor_bytes] = report;
  Json tensors = Json::array();
  Json values = Json::array();
  for (const Entry& entry : entries) {
    if (entry.tensor == nullptr) {
      values.push_back({{"name", entry.name},
                        {"value", value_to_json(*entry.value)},
                        {"per_rank", entry.per_rank}});
      continue;
    }
    tensors.push_back({{"name", entry.name},
                       {"dtype", entry.tensor->dtype.name},
                       {"shape", entry.tensor->shape},
                       {"bytes", entry.bytes},
                       {"devices", list_device_names(entry.devices)},
                       {"role", kRoleNames.at(static_cast<size_t>(entry.tensor->role))},
                       {"chunks", entry.chunks},
                       {"per_rank", entry.per_rank},
                       {"tied_to", entry.tied_to.empty() ? Json() : Json(entry.tied_to)}});
    if (!stats.empty()) tensors.back()["stats"] = stats_to_json(stats[&entry - entries.data()]);
  }
  Json warnings_json = Json::array();
  for (const Warning& warning : warnings) {
    warnings_json.push_back({{"code", warning.code}, {"message", warning.text}});
  }
  print_json({{"path", info.path},
              {"format", info.format},
              {"version", info.version},
              {"ranks", info.ranks},
              {"files", info.files},
              {"stored_bytes", info.stored_bytes},
              {"tensor_bytes", tensor_bytes},
              {"tensors", std::move(tensors)},
              {"values", std::move(values)},
              {"warnings", std::move(warnings_json)}});
}

std::string format_stats(const InspectReport& report, const Row& row) {
  Stats all;
  for (const size_t i : row.entries) all.add(report.stats[i].value_or(Stats{}));
  std::string text;
  if (all.finite_count > 0) {
    text = fmt::format("min {:.4g}  max {:.4g}  mean {:.4g}", all.min, all.max, all.mean());
  }
  if (all.nan_count > 0) text += fmt::format("  NaN {}", all.nan_count);
  if (all.inf_count > 0) text += fmt::format("  Inf {}", all.inf_count);
  return text.erase(0, text.find_first_not_of(' '));
}

std::vector<std::string> format_row(const InspectReport& report, const Row& row) {
  const Entry& first = report.entries[row.entries[0]];
  const std::string name =
      row.entries.size() > 1 ? fmt::format("{} (x{})", escape_string(row.name), row.entries.size())
                             : escape_string(first.name.empty() ? "(root)" : first.name);
  std::set<std::string> tensor_types;
  std::set<std::string> dtypes;
  std::set<Device> devices;
  int64_t bytes = 0;
  int64_t max_chunk_count = 0;
  for (const size_t i : row.entries) {
    const Entry& entry = report.entries[i];
    if (entry.tensor == nullptr) continue;
    tensor_types.insert(format_tensor_type(*entry.tensor));
    dtypes.insert(escape_string(entry.tensor->dtype.name));
    devices.insert(entry.devices.begin(), entry.devices.end());
    bytes += entry.bytes;
    max_chunk_count = std::max(max_chunk_count, entry.chunks);
  }
  if (tensor_types.empty() && row.entries.size() > 1) return {name, "non-tensor values"};
  if (tensor_types.empty()) {
    return {name, format_value(*first.value) +
                      (first.per_rank ? "  (per rank; the first is shown)" : "")};
  }
  std::string note = first.per_rank ? "per rank" : "";
  if (!first.per_rank && max_chunk_count > 1) note = pluralize(max_chunk_count, "chunk");
  if (!first.tied_to.empty() && row.entries.size() == 1) {
    note = "tied to " + escape_string(first.tied_to);
  }
  std::vector<std::string> line = {
      name,
      tensor_types.size() == 1
          ? *tensor_types.begin()
          : fmt::format("{}, {} shapes", fmt::join(dtypes, "+"), tensor_types.size()),
      format_size(bytes), format_devices({devices.begin(), devices.end()}), note};
  if (!report.stats.empty()) line.insert(line.end() - 1, format_stats(report, row));
  return line;
}

void print_as_text(const InspectReport& report, bool all) {
  constexpr size_t kScreenRows = 40;
  const auto& [info, entries, stats, warnings, tensor_bytes] = report;
  const std::vector<Row> rows = fold_entries(entries, all ? entries.size() : kScreenRows);
  const auto tensors =
      std::ranges::count_if(entries, [](auto& entry) { return entry.tensor != nullptr; });
  fmt::print("{}\n{} format{}, saved by {}: {} ({}) in {} ({})\n\n", escape_string(info.path),
             info.format, info.format == "ckpt" ? fmt::format(" {}", info.version) : "",
             pluralize(info.ranks, "rank"), pluralize(tensors, "tensor"), format_size(tensor_bytes),
             pluralize(info.files, "file"), format_size(info.stored_bytes));
  const size_t shown_count = all ? rows.size() : std::min(rows.size(), kScreenRows);
  std::vector<std::vector<std::string>> table;
  table.reserve(shown_count);
  for (size_t i = 0; i < shown_count; ++i) table.push_back(format_row(report, rows[i]));
  print_table(table);
  if (shown_count < rows.size())
    fmt::print("and {} more; --all lists every name\n", rows.size() - shown_count);
  if (!warnings.empty()) fmt::print("\n");
  for (const Warning& warning : warnings) fmt::print("warning: {}\n", warning.text);
}

// Names the tensors that contain NaN or Inf, because folded rows hide them.
void add_non_finite_warning(InspectReport& report) {
  std::vector<std::string> names;
  for (size_t i = 0; i < report.stats.size(); ++i) {
    const Stats stats = report.stats[i].value_or(Stats{});
    if (stats.nan_count + stats.inf_count > 0) names.push_back(report.entries[i].name);
  }
  if (names.empty()) return;
  report.warnings.push_back(
      {"not_finite", fmt::format("NaN or Inf is in {}.", format_names(names))});
}

}  // namespace

int run_inspect(const Arguments& arguments) {
  const FilteredSources sources({arguments.path}, arguments.filter);
  Source& source = sources.get_filtered(0);
  InspectReport report{
      source.info(), list_entries(source), {}, find_warnings(sources.get_unfiltered(0))};
  for (const Entry& entry : report.entries) report.tensor_bytes += entry.bytes;
  if (arguments.stats) report.stats = compute_stats(source, report.entries);
  add_non_finite_warning(report);
  if (arguments.json) {
    print_as_json(report);
  } else {
    print_as_text(report, arguments.all);
  }
  return kExitSuccess;
}

}  // namespace ckpt::cli
