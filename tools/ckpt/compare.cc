#include "compare.h"

#include <fmt/format.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <mutex>
#include <unordered_map>

#include "entries.h"
#include "progress.h"
#include "scan.h"
#include "state/names.h"
#include "state/training_directory.h"
#include "tensor/cast.h"

namespace ckpt::cli {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Returns |a - b|: zero for two NaNs or equal infinities, and infinity for any other non-finite
// pair.
double compute_distance(double a, double b) {
  if (a == b || (std::isnan(a) && std::isnan(b))) return 0;
  return std::isfinite(a) && std::isfinite(b) ? std::abs(a - b) : kInfinity;
}

bool is_within_tolerance(const Tolerance& tolerance, double distance, double magnitude) {
  return distance == 0 ||
         (distance < kInfinity && distance <= tolerance.absolute + tolerance.relative * magnitude);
}

// Subtracts as integers, because a double cannot represent every 64-bit value.
template <class Integer>
double compute_integer_distance(const std::byte* a, const std::byte* b) {
  const auto [low, high] =
      std::minmax(*reinterpret_cast<const Integer*>(a), *reinterpret_cast<const Integer*>(b));
  return static_cast<double>(static_cast<uint64_t>(high) - static_cast<uint64_t>(low));
}

struct MismatchStats {
  int64_t count = 0;
  int64_t first_index = INT64_MAX;
  double max_abs_diff = 0;

  void add(const MismatchStats& other) {
    *this = {count + other.count, std::min(first_index, other.first_index),
             std::max(max_abs_diff, other.max_abs_diff)};
  }
};

MismatchStats compare_elements(const DType& type_a, const std::byte* a, const DType& type_b,
                               const std::byte* b, int64_t first_index, int64_t count,
                               const std::optional<Tolerance>& tolerance) {
  const int size = type_a.size;
  const int component_count = count_numbers_per_element(type_a);
  const auto integer_distance =
      type_a.name == "int64" && component_count > 0    ? compute_integer_distance<int64_t>
      : type_a.name == "uint64" && component_count > 0 ? compute_integer_distance<uint64_t>
                                                       : nullptr;
  MismatchStats mismatches;
  Batch x{};
  Batch y{};
  for (int64_t start = 0; start < count; start += kBatchSize) {
    const int64_t end = std::min(start + kBatchSize, count);
    if (type_a == type_b &&
        std::memcmp(a + start * size, b + start * size, (end - start) * size) == 0) {
      continue;
    }
    if (component_count > 0) {
      decode_batch(type_a, a, start, count, x);
      decode_batch(type_b, b, start, count, y);
    }
    for (int64_t i = 0, index = start; index < end; ++i, ++index) {
      double distance = compute_distance(x[i], y[i]);
      double scale = std::abs(y[i]);
      if (component_count == 2) {
        distance = std::hypot(compute_distance(x[2 * i], y[2 * i]),
                              compute_distance(x[2 * i + 1], y[2 * i + 1]));
        scale = std::hypot(y[2 * i], y[2 * i + 1]);
      }
      if (integer_distance != nullptr) {
        distance = integer_distance(a + index * size, b + index * size);
      }
      const bool are_equal =
          tolerance && component_count > 0
              ? is_within_tolerance(*tolerance, distance, scale)
              : distance == 0 && std::memcmp(a + index * size, b + index * size, size) == 0;
      if (!are_equal) mismatches.add({1, first_index + index, distance});
    }
  }
  return mismatches;
}

class TreeComparator {
 public:
  TreeComparator(Source& a, Source& b, std::optional<Tolerance> tolerance)
      : a_(a), b_(b), tolerance_(tolerance) {}

  Comparison compare_trees() {
    compare_nodes(&a_.tree(), &b_.tree(), "", "");
    std::vector<MismatchStats> mismatches_by_item(items_.size());
    std::mutex mutex;
    scan_tensors(items_, Progress("comparing").on_progress(),
                 [&](size_t item, int64_t first_index, int64_t count, const std::byte* a,
                     const std::byte* b) {
                   const MismatchStats mismatches = compare_elements(
                       a_.tensor(items_[item].a.id).dtype, a, b_.tensor(items_[item].b.id).dtype, b,
                       first_index, count, tolerance_);
                   const std::lock_guard guard(mutex);
                   mismatches_by_item[item].add(mismatches);
                 });
    for (size_t i = 0; i < items_.size(); ++i) {
      if (mismatches_by_item[i].count == 0) continue;
      const TensorInfo& info = a_.tensor(items_[i].a.id);
      const int64_t first_index = mismatches_by_item[i].first_index;
      result_.differences.push_back(
          {items_[i].name, "elements", format_tensor_type(info),
           format_tensor_type(b_.tensor(items_[i].b.id)), mismatches_by_item[i].count,
           count_elements(info.shape), mismatches_by_item[i].max_abs_diff,
           split_range(Box::from_shape(info.shape), first_index, first_index + 1)[0].offset});
    }
    return std::move(result_);
  }

 private:
  // Unwraps objects, and per-rank values of a single rank, which compare equal to shared values.
  static const Node* unwrap_node(Source& source, const Node* node, const std::string& name) {
    if (node == nullptr) return nullptr;
    node = &node->unwrap_objects();
    if (node->kind != Kind::kByRank || source.rank_count(*node) != 1) return node;
    return unwrap_node(source, source.rank_value(*node, 0, name), name);
  }

  static std::string format_node(const Source& source, const Node* node) {
    if (node == nullptr) return "";
    if (node->kind == Kind::kTensor) return format_tensor_type(source.tensor(node->number));
    return node->kind == Kind::kByRank
               ? fmt::format("<values of {} ranks>", source.rank_count(*node))
               : format_value(*node);
  }

  void compare_nodes(const Node* a, const Node* b, const std::string& name,
                     const std::string& rank_suffix) {
    a = unwrap_node(a_, a, name);
    b = unwrap_node(b_, b, name);
    const auto add_difference = [&](const char* kind) {
      result_.differences.push_back(
          {name + rank_suffix, kind, format_node(a_, a), format_node(b_, b)});
    };
    if (a == nullptr || b == nullptr) {
      if (a != b) add_difference(a != nullptr ? "only_in_a" : "only_in_b");
    } else if (a->kind != b->kind || (a->kind == Kind::kRecord && a->text != b->text)) {
      add_difference("type");
    } else if (a->kind == Kind::kTensor) {
      const TensorInfo& x = a_.tensor(a->number);
      const TensorInfo& y = b_.tensor(b->number);
      ++result_.tensor_count;
      if (x.shape != y.shape) return add_difference("shape");
      if (x.dtype != y.dtype && !(tolerance_ && is_floating(x.dtype) && is_floating(y.dtype))) {
        return add_difference("dtype");
      }
      items_.push_back({name + rank_suffix, {&a_, a->number}, {&b_, b->number}});
    } else if (a->kind == Kind::kByRank) {
      for (int i = 0; i < std::max(a_.rank_count(*a), b_.rank_count(*b)); ++i) {
        compare_nodes(a_.rank_value(*a, i, name), b_.rank_value(*b, i, name), name,
                      fmt::format(" (rank {})", i));
      }
    } else if (a->kind == Kind::kDict || a->kind == Kind::kList || !is_plain(*a) || !is_plain(*b)) {
      compare_children(*a, *b, name, rank_suffix);
    } else {
      ++result_.value_count;
      if (!are_equal(*a, *b)) add_difference("value");
    }
  }

  void compare_children(const Node& a, const Node& b, const std::string& name,
                        const std::string& rank_suffix) {
    const std::vector<Child> children_b = list_named_children(b, name);
    std::unordered_map<std::string_view, const Node*> unmatched;
    for (const Child& child : children_b) unmatched.emplace(child.name, child.value);
    for (const Child& child : list_named_children(a, name)) {
      const auto other = unmatched.extract(child.name);
      compare_nodes(child.value, other ? other.mapped() : nullptr, child.name, rank_suffix);
    }
    for (const Child& child : children_b) {
      if (unmatched.contains(child.name)) {
        compare_nodes(nullptr, child.value, child.name, rank_suffix);
      }
    }
  }

  [[nodiscard]] bool are_equal(const Node& a, const Node& b) const {
    if (a.kind == Kind::kFloat && tolerance_) {
      const auto y = std::bit_cast<double>(b.number);
      return is_within_tolerance(*tolerance_, compute_distance(std::bit_cast<double>(a.number), y),
                                 std::abs(y));
    }
    if (a.kind != Kind::kRecord || !a.text.ends_with("set")) return a == b;
    const auto sort_items = [](std::vector<Node> items) {
      std::sort(items.begin(), items.end());
      return items;
    };
    return sort_items(a.children) == sort_items(b.children);
  }

  Source& a_;
  Source& b_;
  std::optional<Tolerance> tolerance_;
  std::vector<ScanItem> items_;
  Comparison result_;
};

}  // namespace

Comparison compare_sources(Source& a, Source& b, std::optional<Tolerance> tolerance) {
  std::ranges::for_each(a.tree().children, check_entry);
  std::ranges::for_each(b.tree().children, check_entry);
  return TreeComparator(a, b, tolerance).compare_trees();
}

}  // namespace ckpt::cli
