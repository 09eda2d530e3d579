#include "ckpt/libtorch/schedulers.h"

#include "ckpt/checkpoint/plain.h"
#include "state/names.h"

namespace ckpt {
namespace {

using torch::optim::LRScheduler;
using Plateau = torch::optim::ReduceLROnPlateauScheduler;

struct StepCountAccessor : LRScheduler {
  static constexpr auto kStepCountMember = &StepCountAccessor::step_count_;
};

// LibTorch has no accessors for this scheduler's progress. An explicit template instantiation may
// name private members, and this one exposes them through a friend function.
std::tuple<float&, int&, int&, int&> get_progress_fields(Plateau& scheduler);

template <auto... kMembers>
struct PrivateMemberAccessor {
  friend std::tuple<float&, int&, int&, int&> get_progress_fields(Plateau& scheduler) {
    return {scheduler.*kMembers...};
  }
};
template struct PrivateMemberAccessor<&Plateau::best, &Plateau::num_bad_epochs,
                                      &Plateau::cooldown_counter, &Plateau::last_epoch>;

constexpr std::array kPlateauKeys{"best", "num_bad_epochs", "cooldown_counter", "last_epoch"};

Node make_stateful_node(const Encoder& encoder, Node dict) {
  return Node::object(tag::kStateful, encoder.is_restoring() ? Node{} : std::move(dict));
}

template <class T>
T read_field(const Node& dict, const char* key, const std::string& name) {
  const Node* value = dict.find(key);
  if (value == nullptr)
    throw_type_mismatch(dict, name, c10::str("a scheduler that needs \"", key, '"'));
  return Plain<T>::read(*value, join(name, key));
}

}  // namespace

// Python's scheduler sets the learning rate of epoch 0 in its constructor, and LibTorch's in its
// first step(), so `last_epoch` is one less than the step count.
Entry scheduler_entry(LRScheduler& scheduler) {
  unsigned& count = scheduler.*StepCountAccessor::kStepCountMember;
  return {[&count](Encoder& encoder, const std::string&) {
            Node dict = Node::dict();
            dict.add(Node::string("last_epoch"), Node::integer(int64_t{count} - 1));
            dict.add(Node::string("_step_count"), Node::integer(count));
            return make_stateful_node(encoder, std::move(dict));
          },
          [&count](const Node& change, Decoder& decoder, const std::string& name) {
            decoder.changes.emplace_back(
                [&count, last_epoch = read_field<int>(change, "last_epoch", name)] {
                  count = last_epoch + 1U;
                });
          }};
}

Entry scheduler_entry(Plateau& scheduler) {
  return {[&scheduler](Encoder& encoder, const std::string&) {
            Node dict = Node::dict();
            const auto* key = kPlateauKeys.begin();
            std::apply(
                [&]<class... T>(T&... values) {
                  (dict.add(Node::string(*key++), Plain<T>::write(values)), ...);
                },
                get_progress_fields(scheduler));
            return make_stateful_node(encoder, std::move(dict));
          },
          [&scheduler](const Node& change, Decoder& decoder, const std::string& name) {
            const auto* key = kPlateauKeys.begin();
            const auto queue_change = [&]<class T>(T& value) {
              decoder.changes.emplace_back(
                  [&value, saved = read_field<T>(change, *key++, name)] { value = saved; });
            };
            std::apply([&](auto&... values) { (queue_change(values), ...); },
                       get_progress_fields(scheduler));
          }};
}

}  // namespace ckpt
