// States and checkpoints without tensor data, for tests of restore planning.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <initializer_list>
#include <string>
#include <utility>
#include <vector>

#include "ckpt/state/source.h"
#include "state/annotate.h"
#include "state/optimizer.h"

namespace ckpt::test {

/// A checkpoint with the tree that a save of `state` stores. Reading tensor data fails the test.
class MetadataSource final : public Source {
 public:
  explicit MetadataSource(State state, int rank_count = 1) : state_(std::move(state)) {
    annotate(state_);
    info_.ranks = rank_count;
  }

  [[nodiscard]] const SourceInfo& info() const override { return info_; }
  [[nodiscard]] const Node& tree() const override { return state_.tree; }
  [[nodiscard]] const TensorInfo& tensor(TensorId id) const override {
    return state_.tensors.at(id).info;
  }
  [[nodiscard]] int64_t chunk_count(TensorId /*id*/) const override { return 1; }
  void read(std::span<const Read> /*reads*/, const ReadOptions& /*options*/) override {
    ADD_FAILURE() << "planning read tensor data";
  }
  std::vector<Error> verify(const ProgressCallback& /*on_progress*/) override { return {}; }

 private:
  const Node* find_stored_value(int64_t /*slot*/, int /*rank*/,
                                const std::string& /*name*/) override {
    return nullptr;
  }

  State state_;
  SourceInfo info_;
};

inline Node add_tensor(State& state, const Dims& shape = {2}, Role role = Role::kPlain,
                       Device device = Device::host()) {
  Tensor tensor = Tensor::from_view({"float32", 4},
                                    View::make_dense(nullptr, Box::from_shape(shape), 4, device));
  tensor.info.role = role;
  return state.add(std::move(tensor));
}

inline Node make_dict(std::initializer_list<std::pair<std::string_view, Node>> entries) {
  Node dict = Node::dict();
  for (const auto& [key, value] : entries) dict.add(Node::string(key), value);
  return dict;
}

/// Returns {"model": module}. The module's parameters are `names`, with tensor IDs in that order.
inline State make_model_state(const std::vector<std::string>& names,
                              Device device = Device::host()) {
  State state;
  Node module = Node::dict();
  for (const std::string& name : names) {
    module.add(Node::string(name), add_tensor(state, {2}, Role::kParameter, device));
  }
  state.tree = make_dict({{"model", Node::object(tag::kModule, std::move(module))}});
  return state;
}

struct ParameterGroup {
  std::vector<TensorId> parameters;
  int64_t lr = 1;
};

/// Adds the optimizer "optim" to `state`. With `has_state`, each parameter has an "exp_avg".
inline void add_optimizer(State& state, const std::vector<ParameterGroup>& groups, bool has_state,
                          std::string_view class_name = "Adam") {
  Node parameter_states = Node::dict();
  Node group_list = Node::list();
  Node parameters = Node::list();
  for (const ParameterGroup& group : groups) {
    Node indices = Node::list();
    for (const TensorId id : group.parameters) {
      indices.children.push_back(Node::integer(std::ssize(parameters.children)));
      parameters.children.push_back(Node::tensor(id));
      if (!has_state) continue;
      const TensorInfo info = state.tensors[id].info;
      parameter_states.add(
          indices.children.back(),
          make_dict({{"exp_avg", add_tensor(state, info.shape, Role::kPlain, info.device())}}));
    }
    group_list.children.push_back(
        make_dict({{"lr", Node::integer(group.lr)}, {"params", indices}}));
  }
  Node dict = make_dict({{"state", parameter_states}, {"param_groups", group_list}});
  dict.add(Node::attribute(optimizer_key::kParameters), std::move(parameters));
  dict.add(Node::attribute(optimizer_key::kClass), Node::string(class_name));
  state.tree.add(Node::string("optim"), Node::object(tag::kOptimizer, std::move(dict)));
}

/// Matches a callable that throws an Error with `code` whose message contains `substring`.
inline auto ThrowsError(ErrorCode code, const std::string& substring) {
  return testing::Throws<Error>(
      testing::AllOf(testing::Property(&Error::code, code),
                     testing::Property(&Error::what, testing::HasSubstr(substring))));
}

}  // namespace ckpt::test
