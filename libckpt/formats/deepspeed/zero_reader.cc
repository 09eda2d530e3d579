// ZeRO flattens each parameter group into one vector per rank, called a partition here. The master
// weights and each tensor of the optimizer state have the same layout:
// - Stages 1 and 2 concatenate the group's parameters, pad the end, and split the result evenly.
// - Stage 3 pads each parameter, splits it evenly, and concatenates each rank's slices. It divides
//   a large group into sub-groups, each with its own partitions.
#include <algorithm>
#include <map>
#include <set>

#include "base/strings.h"
#include "base/throw_error.h"
#include "formats/deepspeed/deepspeed.h"
#include "formats/deepspeed/rank_files.h"
#include "state/names.h"
#include "state/optimizer.h"
#include "state/training_directory.h"
#include "state/wrappers.h"

namespace ckpt {
namespace deepspeed {
namespace {

using Range = ComposedSource::Range;

// One range for each rank, which covers all of its vector.
using Partitions = std::vector<Range>;

struct Parameter {
  std::string name;
  Dims shape;
  size_t flat_index = 0;  // Of its group, or under stage 3 of its sub-group.
  int64_t offset = 0;     // In the concatenated partitions, or under stage 3 in each partition.
  TensorId master = -1;
};

// The keys of the model and optimizer files that describe the layout, or are read separately.
const std::set<std::string_view> kLayoutKeys = {"module",
                                                "optimizer",
                                                "lr_scheduler",
                                                "buffer_names",
                                                "param_shapes",
                                                "shared_params",
                                                "frozen_param_shapes",
                                                "frozen_param_fragments",
                                                "base_optimizer_state",
                                                "optimizer_state_dict",
                                                "single_partition_of_fp32_groups",
                                                "fp32_flat_groups",
                                                "group_paddings",
                                                "param_alignment_paddings",
                                                "param_slice_mappings",
                                                "partition_count",
                                                "zero_stage"};

int64_t divide_rounding_up(int64_t dividend, int64_t divisor) {
  return dividend / divisor + (dividend % divisor != 0 ? 1 : 0);
}

class ZeroReader {
 public:
  ZeroReader(ComposedSource& source, const PathProbe& directory)
      : source_(source),
        path_(directory.path),
        files_(open_rank_files(source, directory)),
        model_file_(files_.models[0]),
        module_(model_file_.get("module", Kind::kDict)),
        rank_count_(std::ssize(files_.optimizers)) {
    for (size_t i = 0; i < module_.children.size(); i += 2) {
      module_indices_.emplace(module_.children[i].text, i);
      stripped_indices_.emplace(strip_wrappers(module_.children[i].text), i);
    }
  }

  DeepSpeedState read_state() {
    DeepSpeedState state{Node::dict(), static_cast<int>(std::max<int64_t>(rank_count_, 1))};
    const auto add_entry = [&](std::string_view key, Node value) {
      state.entries.add(Node::string(key), std::move(value));
    };
    if (rank_count_ > 0) add_master_weights();
    add_entry(training_key::kModel, read_model());
    try {
      if (Node optimizer = read_optimizer(); optimizer.kind != Kind::kNone) {
        add_entry(training_key::kOptimizer, std::move(optimizer));
      }
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kInvalid) throw;
      add_entry(training_key::kOptimizer, make_failed_entry(error));
    }
    if (const Node* scheduler = find_value(model_file_.source->tree(), "lr_scheduler")) {
      add_entry(training_key::kScheduler, source_.import_node(model_file_.part, *scheduler));
    }
    add_other_values(state.entries);
    return state;
  }

 private:
  [[nodiscard]] const Node& get_zero_state(size_t rank) const {
    return files_.optimizers[rank].get("optimizer_state_dict", Kind::kDict);
  }

  [[nodiscard]] Dims parse_shape(const Node& node) const {
    TensorInfo info{{"uint8", 1}, {}, {}};
    for (const Node& extent : node.children) {
      info.shape.push_back(extent.kind == Kind::kInt ? extent.number : -1);
    }
    model_file_.require_match(is_valid_shape(info), "a parameter's shape");
    return info.shape;
  }

  // Returns the range that covers all of `value`, a vector in `file`.
  static Range get_full_range(const RankFile& file, const Node* value, std::string_view subject) {
    file.require_match(value != nullptr && value->kind == Kind::kTensor, subject);
    const Dims& shape = file.source->tensor(value->number).shape;
    file.require_match(shape.size() == 1, subject);
    return {file.part, value->number, 0, shape[0]};
  }

  // Adds a tensor of `shape` from its slices at `offset` in `partitions`.
  Node add_tensor(const std::string& name, const Dims& shape, int64_t offset,
                  const Partitions& partitions) {
    int64_t remaining_count = count_elements(shape);
    const int64_t slice_size = divide_rounding_up(remaining_count, rank_count_);
    std::vector<Range> ranges;
    for (Range range : partitions) {
      const int64_t size = range.count;
      range.begin = files_.is_stage3 ? offset : std::min(offset, size);
      range.count = std::min(remaining_count, files_.is_stage3 ? slice_size : size - range.begin);
      if (!files_.is_stage3) offset -= range.begin;
      remaining_count -= range.count;
      if (range.count > 0 || ranges.empty()) ranges.push_back(range);
    }
    return Node::tensor(source_.add_concatenation(shape, ranges, name));
  }

  void read_master_partitions() {
    const std::string_view key =
        files_.is_stage3 ? "fp32_flat_groups" : "single_partition_of_fp32_groups";
    for (size_t rank = 0; rank < files_.optimizers.size(); ++rank) {
      const RankFile& file = files_.optimizers[rank];
      const std::vector<Node>& vectors = file.get(get_zero_state(rank), key, Kind::kList).children;
      if (rank == 0) masters_.resize(vectors.size());
      file.require_match(vectors.size() == masters_.size(), "the number of groups");
      for (size_t i = 0; i < vectors.size(); ++i) {
        masters_[i].push_back(get_full_range(file, &vectors[i], key));
        file.require_match(!files_.is_stage3 || masters_[i][rank].count == masters_[i][0].count,
                           "the size of a partition");
      }
    }
  }

  void require_valid_shapes(bool condition) const {
    model_file_.require_match(condition, "the sizes of the parameters (param_shapes)");
  }

  void locate_stage2_parameters(const std::vector<Node>& groups) {
    require_valid_shapes(groups.size() == masters_.size());
    // Since 0.20, a parameter may be followed by padding that aligns the next one.
    const Node* paddings = find_value(get_zero_state(0), "param_alignment_paddings");
    require_valid_shapes(paddings == nullptr || paddings->children.size() == groups.size());
    for (size_t group = 0; group < groups.size(); ++group) {
      const std::vector<Node>& shapes = groups[group].children;
      require_valid_shapes(paddings == nullptr ||
                           2 * paddings->children[group].children.size() == shapes.size());
      int64_t stored_count = 0;
      for (const Range& range : masters_[group]) {
        require_valid_shapes(!__builtin_add_overflow(stored_count, range.count, &stored_count));
      }
      int64_t offset = 0;
      for (size_t i = 0; i < shapes.size(); i += 2) {
        parameters_.push_back({shapes[i].text, parse_shape(shapes[i + 1]), group, offset});
        const int64_t padding =
            paddings != nullptr ? paddings->children[group].children[i / 2].number : 0;
        require_valid_shapes(offset <= stored_count && padding >= 0 && padding <= stored_count);
        offset += count_elements(parameters_.back().shape) + padding;
      }
      // Older releases keep some of the final padding.
      require_valid_shapes(divide_rounding_up(offset, 2 * rank_count_) ==
                           divide_rounding_up(stored_count, 2 * rank_count_));
    }
  }

  // `groups` may list groups or sub-groups. No parameter crosses the end of a sub-group.
  void locate_stage3_parameters(const std::vector<Node>& groups) {
    size_t flat_index = 0;
    int64_t offset = 0;
    require_valid_shapes(!masters_.empty());
    for (const Node& group : groups) {
      for (size_t i = 0; i < group.children.size(); i += 2) {
        Dims shape = parse_shape(group.children[i + 1]);
        const int64_t slice_size = divide_rounding_up(count_elements(shape), rank_count_);
        while (slice_size > 0 && offset == masters_[flat_index][0].count) {
          require_valid_shapes(++flat_index < masters_.size());
          offset = 0;
        }
        parameters_.push_back({group.children[i].text, std::move(shape), flat_index, offset});
        offset += slice_size;
        require_valid_shapes(offset <= masters_[flat_index][0].count);
      }
    }
    require_valid_shapes(flat_index + 1 == masters_.size() && offset == masters_.back()[0].count);
  }

  void add_master_weights() {
    read_master_partitions();
    const Node& shapes = model_file_.get("param_shapes", Kind::kList);
    require_valid_shapes(std::ranges::all_of(
        shapes.children, [](const Node& group) { return group.kind == Kind::kDict; }));
    for (const RankFile& file : files_.models) {
      file.require_match(file.get("param_shapes", Kind::kList) == shapes, "param_shapes");
      file.require_match(
          file.get("global_steps", Kind::kInt) == model_file_.get("global_steps", Kind::kInt),
          "global_steps");
    }
    if (files_.is_stage3) {
      locate_stage3_parameters(shapes.children);
    } else {
      locate_stage2_parameters(shapes.children);
    }
    for (Parameter& parameter : parameters_) {
      parameter.master = add_tensor(parameter.name, parameter.shape, parameter.offset,
                                    masters_[parameter.flat_index])
                             .number;
    }
  }

  // Returns the index of a parameter's key in the children of `module_`, or their count if it has
  // none. A wrapper may remove its level from the key, but not from the parameter's name.
  [[nodiscard]] size_t find_module_index(const std::string& name) const {
    if (const auto entry = module_indices_.find(name); entry != module_indices_.end()) {
      return entry->second;
    }
    const auto entry = stripped_indices_.find(strip_wrappers(name));
    return entry != stripped_indices_.end() ? entry->second : module_.children.size();
  }

  // Returns the complete tensors that replace entries of `module_`, by parameter name.
  std::map<std::string, Node> collect_parameters() {
    std::map<std::string, Node> tensors;
    for (const Parameter& parameter : parameters_) {
      require_valid_shapes(tensors.emplace(parameter.name, Node::tensor(parameter.master)).second);
    }
    const Node* frozen = find_value(model_file_.source->tree(), "frozen_param_shapes");
    if (!files_.is_stage3 || frozen == nullptr || frozen->kind != Kind::kDict) return tensors;
    for (size_t i = 0; i < frozen->children.size(); i += 2) {
      const std::string& name = frozen->children[i].text;
      const Dims shape = parse_shape(frozen->children[i + 1]);
      Partitions fragments;
      for (const RankFile& file : files_.models) {
        const Node* fragment = file.get("frozen_param_fragments", Kind::kDict).find(name);
        fragments.push_back(get_full_range(file, fragment, quote_string(name)));
        file.require_match(
            fragments.back().count == divide_rounding_up(count_elements(shape), rank_count_),
            quote_string(name));
      }
      tensors.emplace(name, add_tensor(name, shape, 0, fragments));
    }
    return tensors;
  }

  Node read_model() {
    const size_t child_count = module_.children.size();
    std::map<size_t, Node> replacements;  // By index in `module_`.
    // Stages 1 and 2 store tied parameters as one tensor, even if there is no shared_params.
    std::map<TensorId, Node> replacements_by_id;
    Node unlisted = Node::dict();
    for (auto& [name, tensor] : collect_parameters()) {
      const size_t index = find_module_index(name);
      if (index == child_count) {
        unlisted.add(Node::string(name), std::move(tensor));
        continue;
      }
      const Node& stored = module_.children[index + 1];
      if (!files_.is_stage3 && stored.kind == Kind::kTensor) {
        replacements_by_id.emplace(stored.number, tensor);
      }
      replacements.emplace(index, std::move(tensor));
    }
    std::set<size_t> excluded_ties;  // Of parameters that exclude_frozen_parameters left out.
    const Node* ties = find_value(model_file_.source->tree(), "shared_params");
    for (size_t i = 0; ties != nullptr && i + 1 < ties->children.size(); i += 2) {
      const size_t index = find_module_index(ties->children[i].text);
      const size_t original_index = find_module_index(ties->children[i + 1].text);
      if (const auto original = replacements.find(original_index); original != replacements.end()) {
        replacements.emplace(index, original->second);
      } else if (files_.is_stage3 && original_index == child_count) {
        excluded_ties.insert(index);
      }
    }

    Node model = module_.copy_without_children();
    for (size_t i = 0; i < child_count; i += 2) {
      const Node& key = module_.children[i];
      const Node& stored = module_.children[i + 1];
      if (replacements.contains(i)) {
        model.add(key, replacements.at(i));
      } else if (stored.kind == Kind::kTensor && replacements_by_id.contains(stored.number)) {
        model.add(key, replacements_by_id.at(stored.number));
      } else if (!excluded_ties.contains(i)) {
        if (files_.is_stage3) check_not_placeholder(key, stored);
        model.add(key, source_.import_node(model_file_.part, stored));
      }
    }
    model.children.append_range(unlisted.children);
    return model;
  }

  // Under stage 3, a parameter's entry in `module_` has no elements, or one in older releases.
  void check_not_placeholder(const Node& key, const Node& stored) const {
    if (stored.kind != Kind::kTensor || key.text.ends_with("_extra_state") ||
        count_elements(model_file_.source->tensor(stored.number).shape) > 1 ||
        std::ranges::contains(model_file_.get("buffer_names", Kind::kList).children, key)) {
      return;
    }
    throw_unsupported_layout(path_,
                             fmt::format("no values for the parameter {}", quote_string(key.text)));
  }

  // Returns the state dict of the optimizer that ZeRO wraps, whose parameters are the partitions.
  [[nodiscard]] const Node& get_base_optimizer(size_t rank) const {
    const Node* state = get_zero_state(rank).find(files_.is_stage3 ? "optimizer_state_dict"
                                                                   : "base_optimizer_state");
    if (state != nullptr && state->kind == Kind::kList) {
      throw_unsupported_layout(path_, "optimizer state in the elastic_checkpoint format");
    }
    if (state == nullptr || !is_optimizer_dict(*state)) {
      throw_unsupported_layout(path_, "optimizer state that is not a torch.optim state dict");
    }
    return *state;
  }

  [[nodiscard]] const Node* find_flat_state(size_t rank, size_t flat_index) const {
    return get_base_optimizer(rank)
        .find(optimizer_key::kState)
        ->find(Node::integer(static_cast<int64_t>(flat_index)));
  }

  // Returns `value` of the optimizer file of `rank`, with a tensor replaced by its bytes.
  Node read_scalar(size_t rank, const Node& value) {
    if (value.kind != Kind::kTensor) return value;
    Source& file = source_.get_part(files_.optimizers[rank].part);
    const TensorInfo& info = file.tensor(value.number);
    if (count_elements(info.shape) != 1) return {};
    Node bytes{Kind::kBytes, 0, std::string(info.dtype.size, '\0')};
    read_elements(file, value.number, Box::from_shape(info.shape), 0, 1,
                  reinterpret_cast<std::byte*>(bytes.text.data()), "optim");
    return bytes;
  }

  // Returns the partitions of the state entry `key`, or none if it is a scalar such as the step.
  Partitions find_state_partitions(size_t flat_index, const Node& key, const Node& first_value) {
    const std::string subject = "the optimizer state " + quote_string(key.text);
    const bool is_scalar =
        is_plain(first_value) ||
        (first_value.kind == Kind::kTensor &&
         (key.text == "step" ||
          files_.optimizers[0].source->tensor(first_value.number).shape.empty()));
    const Node first_scalar = is_scalar ? read_scalar(0, first_value) : Node{};
    Partitions partitions;
    for (size_t rank = 0; rank < files_.optimizers.size(); ++rank) {
      const RankFile& file = files_.optimizers[rank];
      const Node* state = find_flat_state(rank, flat_index);
      const Node* value = state != nullptr ? state->find(key) : nullptr;
      file.require_match(value != nullptr, subject);
      if (is_scalar) {
        const bool is_equal = read_scalar(rank, *value) == first_scalar;
        if (key.text == "step") file.require_match(is_equal, subject);
        if (is_equal) continue;
      } else if (value->kind == Kind::kTensor) {
        // Unlike the master weights, the state keeps the final padding.
        const Dims& shape = file.source->tensor(value->number).shape;
        const int64_t master_count = masters_[flat_index][rank].count;
        if (shape.size() == 1 && shape[0] >= master_count &&
            shape[0] - master_count < (files_.is_stage3 ? 1 : 2 * rank_count_) &&
            (rank == 0 || shape[0] == partitions[0].count)) {
          partitions.push_back(get_full_range(file, value, subject));
          continue;
        }
      }
      throw_unsupported_layout(path_, subject + ", which does not have one value per element");
    }
    return partitions;
  }

  // Returns the state of each of `parameters`, which are those of one group or sub-group. Returns
  // none before the first step.
  std::vector<Node> split_flat_state(size_t flat_index, std::span<const Parameter> parameters) {
    const Node* flat_state = find_flat_state(0, flat_index);
    if (flat_state == nullptr || flat_state->kind != Kind::kDict) {
      for (size_t rank = 0; rank < files_.optimizers.size(); ++rank) {
        files_.optimizers[rank].require_match(find_flat_state(rank, flat_index) == nullptr,
                                              "the optimizer state");
      }
      return {};
    }
    std::vector<Node> states(parameters.size(), Node::dict());
    for (size_t entry = 0; entry < flat_state->children.size(); entry += 2) {
      const Node& key = flat_state->children[entry];
      const Node& value = flat_state->children[entry + 1];
      const Partitions partitions = find_state_partitions(flat_index, key, value);
      for (size_t i = 0; i < parameters.size(); ++i) {
        const Parameter& parameter = parameters[i];
        // An optimizer increments each parameter's step in place, so the steps must not be tied.
        states[i].add(
            key, !partitions.empty() ? add_tensor(join(parameter.name, key.text), parameter.shape,
                                                  parameter.offset, partitions)
                 : value.kind == Kind::kTensor
                     ? Node::tensor(source_.add_copy(files_.optimizers[0].part, value.number))
                     : value);
      }
    }
    return states;
  }

  // With round_robin_gradients, stages 1 and 2 store a group's parameters in the order 0, N, 2N,
  // ..., 1, N + 1, ... for N ranks. Reverses that for `members`, which index `parameters_`.
  void restore_group_order(std::vector<size_t>& members) const {
    if (files_.is_stage3) return;
    std::vector<size_t> reordered(members.size());
    auto next = members.begin();
    for (int64_t rank = 0; rank < rank_count_; ++rank) {
      for (int64_t i = rank; i < std::ssize(members); i += rank_count_) reordered[i] = *next++;
    }
    // The configuration may be only a path. The original order is then assumed to be the module's.
    const Node* config = find_value(model_file_.source->tree(), "ds_config");
    const Node* options = config != nullptr ? config->find("zero_optimization") : nullptr;
    const Node* option = options != nullptr ? options->find("round_robin_gradients") : nullptr;
    const auto get_index = [&](size_t i) { return find_module_index(parameters_[i].name); };
    if (options != nullptr ? option != nullptr && option->number != 0
                           : std::ranges::is_sorted(reordered, {}, get_index)) {
      members = std::move(reordered);
    }
  }

  // Returns None if there is no optimizer. ComposedSource::finish() replaces the indices by names.
  Node read_optimizer() {
    if (rank_count_ == 0) {
      const Node* optimizer = find_value(model_file_.source->tree(), "optimizer");
      if (optimizer == nullptr) return {};
      if (!is_optimizer_dict(*optimizer)) {
        throw_unsupported_layout(path_, "a mixed-precision optimizer without ZeRO");
      }
      return source_.import_node(model_file_.part, *optimizer);
    }
    const Node& stored_groups = *get_base_optimizer(0).find(optimizer_key::kGroups);
    for (size_t rank = 1; rank < files_.optimizers.size(); ++rank) {
      files_.optimizers[rank].require_match(
          *get_base_optimizer(rank).find(optimizer_key::kGroups) == stored_groups, "param_groups");
    }
    Node groups = source_.import_node(files_.optimizers[0].part, stored_groups);
    Node state = Node::dict();
    Node tensors = Node::list();
    std::vector<Node> states(parameters_.size());
    size_t flat_count = 0;
    size_t parameter_count = 0;
    for (Node& group : groups.children) {
      Node* indices = group.find(optimizer_key::kParams);
      require_valid_shapes(indices != nullptr && indices->kind == Kind::kList);
      std::vector<size_t> members;
      for (const Node& index : std::exchange(indices->children, {})) {
        require_valid_shapes(flat_count < masters_.size() &&
                             std::cmp_equal(index.number, flat_count));
        const size_t first = parameter_count;
        while (parameter_count < parameters_.size() &&
               parameters_[parameter_count].flat_index == flat_count) {
          members.push_back(parameter_count++);
        }
        std::ranges::move(
            split_flat_state(flat_count++,
                             std::span(parameters_).subspan(first, parameter_count - first)),
            states.begin() + static_cast<int64_t>(first));
      }
      restore_group_order(members);
      for (const size_t member : members) {
        indices->children.push_back(Node::integer(std::ssize(tensors.children)));
        tensors.children.push_back(Node::tensor(parameters_[member].master));
        if (states[member].kind == Kind::kNone) continue;
        state.add(indices->children.back(), std::move(states[member]));
      }
      erase_entry(group, Node::string(optimizer_key::kParamNames));
    }
    require_valid_shapes(parameter_count == parameters_.size());
    Node optimizer = Node::dict();
    optimizer.add(Node::string(optimizer_key::kState), std::move(state))
        .add(Node::string(optimizer_key::kGroups), std::move(groups))
        .add(Node::attribute(optimizer_key::kParameters), std::move(tensors));
    return Node::object(tag::kOptimizer, std::move(optimizer));
  }

  // Adds the counters, the configuration, the loss scaler and the caller's client_state.
  void add_other_values(Node& entries) {
    const Node& tree = model_file_.source->tree();
    for (size_t i = 0; i < tree.children.size(); i += 2) {
      Node key = tree.children[i];
      if (kLayoutKeys.contains(key.text)) continue;
      Node by_rank{Kind::kByRank};
      for (const RankFile& file : files_.models) {
        const Node* value = file.source->tree().find(key);
        by_rank.children.push_back(value != nullptr ? source_.import_node(file.part, *value)
                                                    : kNoValue);
      }
      const bool is_uniform =
          std::ranges::count(by_rank.children, by_rank.children[0]) == std::ssize(files_.models);
      while (entries.find(key) != nullptr) key.text.insert(0, "client_");
      entries.add(std::move(key), std::move(is_uniform ? by_rank.children[0] : by_rank));
    }
    if (rank_count_ == 0) return;
    const std::vector<Node>& values = get_zero_state(0).children;
    for (size_t i = 0; i < values.size(); i += 2) {
      if (kLayoutKeys.contains(values[i].text) || entries.find(values[i]) != nullptr) continue;
      entries.add(values[i], source_.import_node(files_.optimizers[0].part, values[i + 1]));
    }
  }

  ComposedSource& source_;
  std::string path_;
  RankFiles files_;
  const RankFile& model_file_;  // Of rank 0.
  const Node& module_;
  int64_t rank_count_;  // Zero without ZeRO.
  std::map<std::string, size_t> module_indices_;
  std::map<std::string, size_t> stripped_indices_;
  std::vector<Partitions> masters_;    // By flat index.
  std::vector<Parameter> parameters_;  // The trainable ones, in stored order.
};

}  // namespace
}  // namespace deepspeed

DeepSpeedState read_deepspeed(ComposedSource& source, const PathProbe& directory) {
  return deepspeed::ZeroReader(source, directory).read_state();
}

void reject_zero3_model_file(const Source& source) {
  const Node* module = source.tree().find("module");
  const Node* groups = source.tree().find("param_shapes");
  if (module == nullptr || groups == nullptr) return;
  for (const Node& group : groups->children) {
    for (size_t i = 0; group.kind == Kind::kDict && i < group.children.size(); i += 2) {
      const Node* stored = module->find(group.children[i]);
      const std::vector<Node>& extents = group.children[i + 1].children;
      if (stored == nullptr || stored->kind != Kind::kTensor ||
          std::ranges::equal(source.tensor(stored->number).shape, extents, {}, {}, &Node::number)) {
        continue;
      }
      throw_error(
          ErrorCode::kInvalid,
          "{} is one rank's file of a ZeRO-3 checkpoint, and has no values for parameters such as "
          "{}. Give the path of its directory.",
          quote_string(source.info().path), quote_string(group.children[i].text));
    }
  }
}

}  // namespace ckpt
