#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "checkpoint/adapters.h"
#include "checkpoint/convert/edited_source.h"
#include "checkpoint/load.h"
#include "checkpoint/restore.h"
#include "ckpt/formats/open.h"
#include "distributed/coordinator_scope.h"
#include "formats/format.h"
#include "module.h"
#include "session.h"
#include "trees.h"

namespace ckpt::python {
namespace {

// Names may contain lone surrogates, which nanobind's string conversion rejects.
template <class Class>
auto make_name_getter(std::string Class::* member) {
  return [member](const Class& self) { return to_str(self.*member); };
}

std::vector<std::pair<Dims, Dims>> to_pairs(const std::vector<Box>& boxes) {
  std::vector<std::pair<Dims, Dims>> pairs;
  pairs.reserve(boxes.size());
  for (const Box& box : boxes) pairs.emplace_back(box.offset, box.shape);
  return pairs;
}

void read_local(Source& source, const State& targets, const nb::list& requests) {
  const std::vector<Read> reads = make_reads(targets, to_copies(requests));
  const nb::gil_scoped_release released;
  source.read(reads, {targets.streams, [](int64_t /*byte_count*/) { check_signals(); }});
}

}  // namespace

void bind_source(nb::module_& m) {
  nb::class_<NamedTensor>(m, "NamedTensor")
      .def_prop_ro("name", make_name_getter(&NamedTensor::name))
      .def_ro("id", &NamedTensor::id)
      .def_ro("rank", &NamedTensor::rank)
      .def_ro("rank_count", &NamedTensor::rank_count)
      .def_ro("type", &NamedTensor::type);
  nb::class_<Source>(m, "Source")
      .def_prop_ro("ranks", [](const Source& self) { return self.info().ranks; })
      .def("get_dtype_and_shape",
           [](const Source& self, TensorId id) {
             return std::pair(self.tensor(id).dtype.name, self.tensor(id).shape);
           })
      .def("get_storage_info",
           [](const Source& self, TensorId id) {
             std::vector<std::string> devices;
             for (const Device device : self.tensor(id).devices) devices.push_back(device.name());
             return std::tuple(devices, self.tensor(id).role, self.chunk_count(id));
           })
      .def(
          "list_tensors", [](Source& self) { return list_tensors(self); }, WithoutGil())
      .def("read", read_local);
  m.def("open", [](const Path& path) { return open(path); }, WithoutGil());
  m.def(
      "filter_source",
      [](Source& source, const std::string& select,
         const NameFilter& filter) -> std::unique_ptr<Source> {
        return std::make_unique<EditedSource>(
            source,
            Edits{{.select = select, .include = filter.include, .exclude = filter.exclude}});
      },
      nb::keep_alive<0, 1>(), WithoutGil());
  // Unlike `open`, this does not count as a read of a Manager's step until `record_read`.
  m.def(
      "open_in_session",
      [](const Path& path, const Session& session) {
        const CancellationScope scope = make_cancellation_scope(session.coordinator());
        return open_unrecorded(path, get_default_storage());
      },
      WithoutGil());
  m.def(
      "record_read",
      [](const Path& path, const Source& source) { record_checkpoint_read(path, source.info()); },
      WithoutGil());
}

void bind_plans(nb::module_& m) {
  nb::class_<LoadPlan>(m, "LoadPlan")
      .def("list_allocations",
           [](const LoadPlan& self) {
             nb::list list;
             for (const TensorAllocation& d : self.allocations) {
               list.append(nb::make_tuple(d.saved, to_str(d.name), d.device.index, d.like, d.into,
                                          d.parameter, to_str(d.presentation), d.is_temporary));
             }
             return list;
           })
      .def("build_value", [](const LoadPlan& self, const nb::list& tensors, nb::handle rebuild) {
        return from_node(self.tree, tensors, rebuild);
      });
  m.def("plan_load", plan_load, WithoutGil());
  m.def("split_range", [](const Dims& shape, int64_t begin, int64_t end) {
    return to_pairs(split_range(Box::from_shape(shape), begin, end));
  });
  m.def("elements_overlap", has_overlapping_elements);
  m.def(
      "choose_sending_device",
      [](std::optional<bool> share_reads, bool from_host, std::optional<int> gpu) {
        const auto from = choose_sending_device(share_reads, from_host,
                                                gpu ? std::optional(Device{*gpu}) : std::nullopt);
        return from ? std::optional(from->index) : std::nullopt;
      },
      "share_reads"_a.none(), "from_host"_a, "gpu"_a.none());
  m.def("get_current_device", [] { return get_current_device().index; });
  m.def("get_local_gpu", [] { return get_local_gpu().index; });
}

}  // namespace ckpt::python
