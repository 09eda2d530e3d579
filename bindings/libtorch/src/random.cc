#include "ckpt/libtorch/random.h"

#include <ATen/Context.h>
#include <c10/core/DeviceGuard.h>

#include <mutex>

#include "checkpoint/adapters.h"
#include "ckpt/checkpoint/plain.h"
#include "state/names.h"
#include "torch_tensors.h"

namespace ckpt {
namespace {

using libtorch::to_torch_device;
using libtorch::TorchTensors;
using namespace std::string_view_literals;

// The pickle that Python writes for a torch.Generator: a constructor call on persistent value 0
// (the device), then the state tuple (0, None, persistent value 1), whose tensor includes seed and
// offset.
constexpr std::string_view kGeneratorClass = "torch._C.Generator";
constexpr std::string_view kGeneratorPickle =
    "\x80\x04"
    "ctorch._C\nGenerator\n"
    "\x8c\x05valueK\x00\x86Q\x85R"
    "K\x00N\x8c\x05valueK\x01\x86Q\x87"
    "b."sv;

// Also sets the generator's device, or torch may open a context on the current one, often GPU 0.
template <class Operation>
auto with_generator_lock(at::Generator generator, const Operation& operation) {
  const c10::DeviceGuard device(generator.device());
  const std::lock_guard guard(generator.mutex());
  return operation(generator);
}

at::Generator get_default_generator(Device device) {
  return at::globalContext().defaultGenerator(to_torch_device(device));
}

Node encode_state(const at::Generator& generator, Encoder& encoder, const std::string& name) {
  const at::Tensor state =
      with_generator_lock(generator, [](at::Generator& locked) { return locked.get_state(); });
  Node node = encoder.use<TorchTensors>().add(encoder, state, name);
  encoder.state.tensors[node.number].info.role = Role::kHostOnly;
  return node;
}

void decode_state(const at::Generator& generator, const Node& saved, Decoder& decoder,
                  const std::string& name) {
  const at::Tensor state = decoder.target.use<TorchTensors>().get_received(saved, name).cpu();
  try {
    with_generator_lock(generator, [&](at::Generator& locked) { locked.clone().set_state(state); });
  } catch (const c10::Error&) {
    throw_type_mismatch(
        saved, name,
        c10::str("a generator on ", generator.device(), ", whose state has a different format"));
  }
  decoder.changes.emplace_back([generator, state] {
    with_generator_lock(generator, [&](at::Generator& locked) { locked.set_state(state); });
  });
}

void decode_gpu_generators(const Node& saved, Decoder& decoder, const std::string& name) {
  const std::vector<Node> states =
      saved.kind == Kind::kTensor ? std::vector{saved} : plain::get_items(saved, name);
  const std::vector<Device> gpus = decoder.target.gpus();
  const std::vector<size_t> indices = select_generator_states(states.size(), gpus);
  for (size_t i = 0; i < indices.size(); ++i) {
    decode_state(get_default_generator(gpus[i]), states[indices[i]], decoder, name);
  }
  if (gpus.empty() && !states.empty()) decoder.skipped.push_back(name);
}

void decode_default_generators(const Node& saved, Decoder& decoder, const std::string& name) {
  bool has_host_state = false;
  for (const Child& child : list_named_children(saved, name)) {
    const std::string key = normalize_generator_key(child.subscript().text);
    if (key == "cuda") decode_gpu_generators(*child.value, decoder, child.name);
    if (key != "torch") continue;
    decode_state(get_default_generator(Device::host()), *child.value, decoder, name);
    has_host_state = true;
  }
  if (!has_host_state) throw_type_mismatch(saved, name, "an RNG");
}

}  // namespace

Entry Adapter<RNG>::entry(RNG /*rng*/) {
  return {[](Encoder& encoder, const std::string& name) {
            encoder.use<TorchTensors>();
            if (encoder.is_restoring()) return Node::object(tag::kRng, {});
            Node gpus = Node::list();
            for (const Device gpu : encoder.gpus()) {
              gpus.children.push_back(encode_state(get_default_generator(gpu), encoder, name));
            }
            Node dict = Node::dict();
            dict.add(Node::string("torch"),
                     encode_state(get_default_generator(Device::host()), encoder, name));
            dict.add(Node::string("cuda"), std::move(gpus));
            return Node::object(tag::kRng, std::move(dict));
          },
          [](const Node& change, Decoder& decoder, const std::string& name) {
            decode_default_generators(change, decoder, name);
          }};
}

Entry Adapter<at::Generator>::entry(const at::Generator& generator) {
  if (!generator.defined()) {
    throw Error(ErrorCode::kInvalid, "the generator is undefined. Create it before adding it.");
  }
  return {[generator](Encoder& encoder, const std::string& name) {
            encoder.use<TorchTensors>();
            if (encoder.is_restoring()) return Node::object(tag::kStateful, {});
            // The device has no index, so that a rank that loads it does not open this rank's GPU.
            const Node device{Kind::kRecord,
                              0,
                              "torch.device",
                              {Node::string(c10::Device(generator.device().type()).str())}};
            return Node{Kind::kRecord,
                        0,
                        std::string(tag::kPickle),
                        {Node::string(kGeneratorClass),
                         {Kind::kBytes, 0, std::string(kGeneratorPickle)},
                         Node::list({device, encode_state(generator, encoder, name)})}};
          },
          [generator](const Node& change, Decoder& decoder, const std::string& name) {
            const Node* state = &change;  // Python programs often save get_state() instead.
            if (change.kind == Kind::kRecord && !change.children.empty() &&
                change.children[0].text == kGeneratorClass) {
              for_each_node(Kind::kTensor, change, [&](const Node& leaf) { state = &leaf; });
            }
            decode_state(generator, *state, decoder, name);
          }};
}

}  // namespace ckpt
