#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "checkpoint/adapters.h"
#include "ckpt/state/state.h"
#include "module.h"
#include "trees.h"

namespace ckpt::python {
namespace {

/// Address, offset in the global tensor, shape, and strides in elements.
using LocalShard = std::tuple<uintptr_t, Dims, Dims, Dims>;

TensorId add_tensor(State& state, const std::string& dtype, int element_size, Dims shape,
                    int device, const std::vector<LocalShard>& shards, bool sharded) {
  Tensor tensor{{{dtype, element_size}, std::move(shape), {{device}}}, {}, sharded};
  for (auto [address, offset, extents, strides] : shards) {
    if (!sharded) offset.resize(extents.size());
    for (int64_t& stride : strides) stride *= element_size;
    const View& view = tensor.views.emplace_back(View{reinterpret_cast<std::byte*>(address),
                                                      {std::move(offset), std::move(extents)},
                                                      std::move(strides),
                                                      element_size,
                                                      {device}});
    check_shard(view.box, tensor.info.shape);
  }
  return state.add(std::move(tensor)).number;
}

std::optional<TaggedNode> to_reference(std::optional<TensorId> id) {
  return id ? std::optional(TaggedNode{Kind::kTensor, "", nb::none(), *id}) : std::nullopt;
}

}  // namespace

void bind_state(nb::module_& m) {
  nb::enum_<Kind>(m, "Kind")
      .value("TENSOR", Kind::kTensor)
      .value("LIST", Kind::kList)
      .value("DICT", Kind::kDict)
      .value("RECORD", Kind::kRecord)
      .value("OBJECT", Kind::kObject)
      .value("ATTRIBUTE", Kind::kAttribute)
      .value("BY_RANK", Kind::kByRank);
  nb::enum_<Role>(m, "Role")
      .value("PLAIN", Role::kPlain)
      .value("PARAMETER", Role::kParameter)
      .value("BUFFER", Role::kBuffer)
      .value("MOMENT", Role::kOptimizerState)
      .value("HOST_KEPT", Role::kHostOnly);
  nb::class_<TaggedNode>(m, "TaggedNode")
      .def(nb::init<Kind, std::string, nb::object, int64_t>(), "kind"_a, "text"_a,
           "children"_a.none() = nb::none(), "number"_a = 0);
  nb::class_<State>(m, "State")
      .def(nb::init())
      .def("add_tensor", add_tensor)
      .def("set_role",
           [](State& state, TensorId id, Role role) { state.tensors.at(id).info.role = role; })
      .def("set_sign_flips",
           [](State& state, TensorId id, uint16_t bytes) {
             for (View& view : state.tensors.at(id).views) view.sign_flips = bytes;
           })
      .def("mark_replicated",
           [](State& state, TensorId id) { state.tensors.at(id).replicated = true; })
      .def("mark_replaced",
           [](State& state, TensorId id) { state.tensors.at(id).in_place = false; })
      .def("set_stream", [](State& state, int gpu, uintptr_t stream) {
        state.streams[{gpu}] = reinterpret_cast<void*>(stream);
      });
  nb::class_<ContiguousTensors>(m, "ContiguousTensors")
      .def(nb::init<State&, nb::handle, nb::list, nb::object>(), nb::keep_alive<1, 2>())
      .def("add", &ContiguousTensors::add)
      .def("add_entry",
           [](ContiguousTensors& self, nb::handle tensor, Role role, bool replicated) {
             return to_reference(self.add_entry(tensor, role, replicated));
           })
      .def("find_entry", [](const ContiguousTensors& self,
                            nb::handle tensor) { return to_reference(self.find_entry(tensor)); })
      .def("disable", &ContiguousTensors::disable)
      .def("has_added", &ContiguousTensors::has_added)
      .def(
          "set_tree",
          [](ContiguousTensors& self, nb::handle value, nb::handle convert, bool truncate_scalars) {
            self.state().tree = to_node(value, convert, self, truncate_scalars);
          },
          "value"_a.none(), "convert"_a, "truncate_scalars"_a);
}

}  // namespace ckpt::python
