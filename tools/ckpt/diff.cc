#include <cmath>
#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "base/throw_error.h"
#include "commands.h"
#include "compare.h"
#include "filtered_sources.h"
#include "output.h"

namespace ckpt::cli {
namespace {

constexpr size_t kMaxListedDifferences = 40;

std::string format_difference(const Difference& difference) {
  if (difference.kind == "only_in_a") return "only in A: " + difference.a;
  if (difference.kind == "only_in_b") return "only in B: " + difference.b;
  if (difference.kind != "elements") {
    return difference.a == difference.b ? difference.a + " differs"
                                        : difference.a + " vs. " + difference.b;
  }
  return fmt::format("{} of {} differ, by up to {:.6g}; the first at {}", difference.count,
                     pluralize(difference.total, "element"), difference.max_abs_diff,
                     format_shape(difference.first_index));
}

Json to_json_object(const Difference& difference) {
  const auto text_or_null = [](const std::string& text) {
    return text.empty() ? Json() : Json(text);
  };
  Json json = {{"name", difference.name},
               {"kind", difference.kind},
               {"a", text_or_null(difference.a)},
               {"b", text_or_null(difference.b)}};
  if (difference.kind == "elements") {
    json.update(
        {{"count", difference.count},
         {"total", difference.total},
         {"max_abs_diff",
          std::isfinite(difference.max_abs_diff) ? Json(difference.max_abs_diff) : Json("inf")},
         {"first", difference.first_index}});
  }
  return json;
}

}  // namespace

int run_diff(const Arguments& arguments) {
  std::optional<Tolerance> tolerance;
  if (arguments.atol || arguments.rtol) {
    tolerance = {arguments.atol.value_or(0), arguments.rtol.value_or(0)};
    if (!(tolerance->absolute >= 0) || !(tolerance->relative >= 0)) {
      throw_error(ErrorCode::kInvalid, "--atol and --rtol must be non-negative numbers.");
    }
  }
  const FilteredSources sources({arguments.path, arguments.second_path}, arguments.filter);
  Source& a = sources.get_filtered(0);
  Source& b = sources.get_filtered(1);
  const auto [tensor_count, value_count, differences] = compare_sources(a, b, tolerance);

  if (arguments.json) {
    Json differences_json = Json::array();
    for (const Difference& difference : differences) {
      differences_json.push_back(to_json_object(difference));
    }
    print_json({{"ok", differences.empty()},
                {"a", a.info().path},
                {"b", b.info().path},
                {"tensors", tensor_count},
                {"values", value_count},
                {"differences", std::move(differences_json)}});
    return differences.empty() ? kExitSuccess : kExitCheckFailed;
  }
  std::vector<std::vector<std::string>> rows;
  for (const Difference& difference : differences) {
    if (rows.size() == kMaxListedDifferences && !arguments.all) {
      rows.push_back({fmt::format("and {} more; --all lists them",
                                  differences.size() - kMaxListedDifferences)});
      break;
    }
    rows.push_back({difference.name.empty() ? "(root)" : escape_string(difference.name),
                    format_difference(difference)});
  }
  print_table(rows);
  const std::string summary = !differences.empty()
                                  ? pluralize(std::ssize(differences), "difference")
                              : tolerance ? "Equal within the tolerance"
                                          : "Equal";
  fmt::print("{}; {} and {} are in both\n", summary, pluralize(tensor_count, "tensor"),
             pluralize(value_count, "non-tensor value"));
  return differences.empty() ? kExitSuccess : kExitCheckFailed;
}

}  // namespace ckpt::cli
