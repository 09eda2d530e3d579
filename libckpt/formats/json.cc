#include "formats/json.h"

#include <algorithm>
#include <bit>
#include <nlohmann/json.hpp>
#include <unordered_set>

#include "base/strings.h"
#include "base/throw_error.h"
#include "formats/limits.h"
#include "formats/nodes.h"

namespace ckpt {
namespace {

using Json = nlohmann::json;

class JsonTreeBuilder final : public Json::json_sax_t {
 public:
  bool null() override { return add({}); }
  bool boolean(bool value) override { return add({Kind::kBool, value}); }
  bool number_integer(int64_t value) override { return add(Node::integer(value)); }
  bool number_unsigned(uint64_t value) override {
    return value <= INT64_MAX ? number_integer(static_cast<int64_t>(value))
                              : number_float(static_cast<double>(value), {});
  }
  bool number_float(double value, const std::string& /*text*/) override {
    return add({Kind::kFloat, std::bit_cast<int64_t>(value)});
  }
  bool string(std::string& value) override { return add(Node::string(value)); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool key(std::string& value) override { return string(value); }
  bool start_object(size_t /*size*/) override { return open(Node::dict()); }
  bool start_array(size_t /*size*/) override { return open(Node::list()); }

  bool end_object() override {
    std::unordered_set<std::string_view> keys;
    const std::vector<Node>& entries = stack_.back().children;
    for (size_t i = 0; i < entries.size(); i += 2) {
      if (keys.insert(entries[i].text).second) continue;
      throw_error(ErrorCode::kDamaged, "has the key {} twice", quote_string(entries[i].text));
    }
    return end_array();
  }

  bool end_array() override {
    Node container = std::move(stack_.back());
    stack_.pop_back();
    return add(std::move(container));
  }

  bool parse_error(size_t position, const std::string& /*token*/,
                   const Json::exception& /*error*/) override {
    throw_error(ErrorCode::kDamaged, "is truncated, or is not valid JSON, at its byte {}",
                position);
  }

  Node take() { return std::move(stack_[0].children.at(0)); }

 private:
  bool add(Node value) {
    stack_.back().children.push_back(std::move(value));
    return true;
  }

  bool open(Node container) {
    stack_.push_back(std::move(container));
    return true;
  }

  std::vector<Node> stack_ = {Node::list()};
};

// Checks the limits in one pass over the punctuation of `text`. Syntax errors are left to the
// parser.
void check_json_text(std::string_view text, int max_depth, int64_t max_array_size) {
  std::vector<int64_t> array_sizes;  // For each open container; negative for an object.
  int64_t value_count = 1;           // An upper bound: an empty container counts twice.
  for (size_t i = 0; i < text.size(); ++i) {
    const char character = text[i];
    if (character == '"') {
      while (++i < text.size() && text[i] != '"') i += text[i] == '\\' ? 1 : 0;
    } else if (character == '[' || character == '{') {
      if (std::ssize(array_sizes) == max_depth) {
        throw_error(ErrorCode::kInvalid, "nests deeper than the limit of {} levels", max_depth);
      }
      array_sizes.push_back(character == '[' ? 1 : INT64_MIN);
      ++value_count;
    } else if (character == ']' || character == '}') {
      if (!array_sizes.empty()) array_sizes.pop_back();
    } else if ((character == ',' || character == ':') && !array_sizes.empty()) {
      ++value_count;
      if (++array_sizes.back() > max_array_size) {
        throw_error(ErrorCode::kInvalid, "has an array longer than the limit of {} items",
                    max_array_size);
      }
    }
  }
  if (value_count > kMaxJsonValues) {
    throw_error(ErrorCode::kInvalid, "has more than the limit of {} values", kMaxJsonValues);
  }
  // A vector of nodes needs up to three times its size while it grows.
  if (const auto message =
          find_memory_shortage(value_count, value_count * 3 * int64_t{sizeof(Node)})) {
    throw Error(ErrorCode::kInvalid, *message);
  }
}

// Returns the count that check_json_text() computes for `value`.
int64_t count_json_values(const Node& value, int remaining_depth, std::string_view subject) {
  if (value.kind != Kind::kList && value.kind != Kind::kDict) return 1;
  if (remaining_depth == 0) {
    throw_error(ErrorCode::kInvalid,
                "cannot write {}: the state nests deeper than the limit of {} levels. Flatten it.",
                subject, kMaxDepth);
  }
  int64_t count = value.children.empty() ? 2 : 1;
  for (const Node& child : value.children)
    count += count_json_values(child, remaining_depth - 1, subject);
  return count;
}

void append(const Node& value, int depth, int multiline_depth, std::string& text) {
  if (value.kind == Kind::kNone) text += "null";
  if (value.kind == Kind::kBool) text += value.number != 0 ? "true" : "false";
  if (value.kind == Kind::kInt) text += std::to_string(value.number);
  if (value.kind == Kind::kFloat) text += Json(std::bit_cast<double>(value.number)).dump();
  if (value.kind == Kind::kString) text += Json(value.text).dump();
  if (value.kind != Kind::kList && value.kind != Kind::kDict) return;

  const bool object = value.kind == Kind::kDict;
  const bool is_multiline = object && depth < multiline_depth;
  text += object ? '{' : '[';
  for (size_t i = 0; i < value.children.size(); ++i) {
    if (object && i % 2 == 1) {
      text += is_multiline ? ": " : ":";
    } else {
      if (i > 0) text += ',';
      if (is_multiline) text.append("\n").append(2 * (depth + size_t{1}), ' ');
    }
    append(value.children[i], depth + 1, multiline_depth, text);
  }
  if (is_multiline) text.append("\n").append(size_t{2} * depth, ' ');
  text += object ? '}' : ']';
}

}  // namespace

Node parse_json(std::string_view text, int max_depth, int64_t max_array_size) {
  check_json_text(text, max_depth, max_array_size);
  JsonTreeBuilder builder;
  Json::sax_parse(text.begin(), text.end(), &builder);
  return builder.take();
}

void check_json_limits(const Node& value, int max_depth, std::string_view subject) {
  if (count_json_values(value, max_depth, subject) <= kMaxJsonValues) return;
  throw_error(
      ErrorCode::kInvalid,
      "cannot write {}: it exceeds the limit of {} JSON values. Keep bulk data in tensors, or {}.",
      subject, kMaxJsonValues, get_exclude_hint());
}

std::string serialize_json(const Node& value, int multiline_depth) {
  std::string text;
  append(value, 0, multiline_depth, text);
  return text;
}

}  // namespace ckpt
