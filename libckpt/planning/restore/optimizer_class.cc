#include "planning/restore/optimizer_class.h"

#include <algorithm>
#include <array>

#include "base/strings.h"
#include "base/throw_error.h"
#include "state/names.h"
#include "state/optimizer.h"

namespace ckpt {
namespace {

struct AlgorithmSignature {
  std::string_view key;  // An option or a state entry that no later algorithm in the table has.
  std::string_view algorithm;
};

constexpr std::string_view kDecoupledDecay = "decoupled_weight_decay";

constexpr auto kAlgorithmSignatures = std::to_array<AlgorithmSignature>({
    {"exp_inf", "Adamax"},
    {"momentum_decay", "NAdam"},
    {"amsgrad", "Adam"},
    {"dampening", "SGD"},
    {"centered", "RMSprop"},
    {"rho", "Adadelta"},
    {"lr_decay", "Adagrad"},
    {"etas", "Rprop"},
    {"lambd", "ASGD"},
    {"max_iter", "LBFGS"},
    {"ns_steps", "Muon"},
    {"beta2_decay", "Adafactor"},
    {kDecoupledDecay, "RAdam"},
});

std::string_view get_attribute_text(const OptimizerSample& sample, std::string_view name) {
  const Node* value = sample.state_dict.find(Node::attribute(name));
  return value != nullptr ? std::string_view(value->text) : std::string_view();
}

std::string_view get_algorithm(const OptimizerSample& sample) {
  const std::string_view base = get_attribute_text(sample, optimizer_key::kAlgorithm);
  return base.empty() ? get_attribute_text(sample, optimizer_key::kClass) : base;
}

bool is_decay_decoupled(const Node& group) {
  const Node* option = group.find(kDecoupledDecay);
  return option != nullptr && option->number != 0;
}

// Returns the name of the class in torch.optim that `sample` resembles, or an empty string.
std::string_view infer_algorithm(const OptimizerSample& sample) {
  for (const auto& [key, algorithm] : kAlgorithmSignatures) {
    const Node* state = sample.parameter_state;
    if (sample.group.find(key) == nullptr && (state == nullptr || state->find(key) == nullptr)) {
      continue;
    }
    return algorithm == "Adam" && is_decay_decoupled(sample.group) ? "AdamW" : algorithm;
  }
  return {};
}

// Whether each group has an option that marks a family of algorithms and that the other lacks.
bool are_different_families(const Node& first, const Node& second) {
  constexpr std::array kFamilyOptions = {"betas",    "dampening", "alpha",    "rho",
                                         "lr_decay", "etas",      "max_iter", "ns_steps"};
  const auto has_extra_option = [&](const Node& group, const Node& other) {
    return std::ranges::any_of(kFamilyOptions, [&](const char* option) {
      return group.find(option) && !other.find(option);
    });
  };
  return has_extra_option(first, second) && has_extra_option(second, first);
}

bool is_inferred_mismatch(const OptimizerSample& saved, const OptimizerSample& target) {
  if (are_different_families(saved.group, target.group)) return true;
  const std::string_view inferred = infer_algorithm(saved);
  const std::string_view algorithm = get_algorithm(target);
  const bool is_in_table =
      algorithm == "AdamW" ||
      std::ranges::contains(kAlgorithmSignatures, algorithm, &AlgorithmSignature::algorithm);
  if (inferred.empty() || !is_in_table) return false;
  // Without that option, as in older releases of PyTorch, Adam and AdamW have equal state dicts.
  if (inferred == "Adam" && algorithm == "AdamW") return saved.group.find(kDecoupledDecay);
  return inferred != algorithm && inferred != infer_algorithm(target);
}

// Returns a sentence that helps to identify the saved optimizer, or an empty string.
std::string describe_saved_entries(const OptimizerSample& saved) {
  std::string text;
  if (saved.parameter_state != nullptr && saved.parameter_state->kind == Kind::kDict) {
    std::vector<std::string> keys;
    for (Child& entry : list_named_children(*saved.parameter_state, ""))
      keys.push_back(std::move(entry.name));
    if (!keys.empty()) text = fmt::format(" The saved state has {}.", format_names(keys));
  }
  if (is_decay_decoupled(saved.group))
    text += fmt::format(" It was saved with {}=True.", kDecoupledDecay);
  return text;
}

}  // namespace

void check_optimizer_class(const std::string& name, const OptimizerSample& saved,
                           const OptimizerSample& target) {
  const std::string_view saved_class = get_attribute_text(saved, optimizer_key::kClass);
  const std::string_view target_class = get_attribute_text(target, optimizer_key::kClass);
  std::string description = "the optimizer " + quote_string(saved_class);
  if (saved_class.empty()) {
    if (!is_inferred_mismatch(saved, target)) return;
    const std::string_view inferred = infer_algorithm(saved);
    description = "another kind of optimizer";
    if (!inferred.empty())
      description += fmt::format(" ({}, by its options)", quote_string(inferred));
  } else if (saved_class == target_class || get_algorithm(saved) == get_algorithm(target)) {
    return;
  }
  throw_error(
      ErrorCode::kMismatch,
      "{} was saved from {}, but the target is {}.{} Build the optimizer that was saved, or "
      "remove it from the state.",
      format_entry_name(name), description, quote_string(target_class),
      describe_saved_entries(saved));
}

}  // namespace ckpt
