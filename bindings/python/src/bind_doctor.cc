#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "ckpt/doctor/preflight.h"
#include "module.h"
#include "session.h"

namespace ckpt::python {

void bind_doctor(nb::module_& parent) {
  using doctor::Options;
  using doctor::Report;
  nb::module_ m = parent.def_submodule("doctor");
  nb::class_<Options>(m, "Options")
      .def(nb::init<>())
      .def_rw("world_size", &Options::world_size, "value"_a.none())
      .def_rw("nodes", &Options::nodes, "value"_a.none())
      .def_rw("devices_per_node", &Options::devices_per_node, "value"_a.none())
      .def_rw("device", &Options::device)
      .def_rw("rank", &Options::rank, "value"_a.none())
      .def_rw("local_rank", &Options::local_rank, "value"_a.none())
      .def_rw("address", &Options::address, "value"_a.none())
      .def_rw("port", &Options::port, "value"_a.none())
      .def_prop_rw(
          "timeout", [](const Options& self) { return self.timeout.count(); },
          [](Options& self, double seconds) {
            doctor::check_timeout(Seconds(seconds));
            self.timeout = Seconds(seconds);
          });
  nb::class_<Report>(m, "Report")
      .def_ro("world_size", &Report::world_size)
      .def_ro("gpu", &Report::gpu)
      .def_prop_ro("warnings",
                   [](const Report& self) {
                     std::vector<std::string> texts;
                     for (const doctor::Finding& finding : self.findings) {
                       if (!finding.fatal) texts.push_back(finding.text());
                     }
                     return texts;
                   })
      .def("require_ok", &Report::require_ok)
      .def("diagnose_stall", [](const Report& self, double waited) {
        return doctor::diagnose_stall(self, Seconds(waited)).text();
      });
  m.def("is_enabled", &doctor::preflight_enabled);
  m.def("check_variables", &doctor::check_variables);
  m.def("check_launch", [](Options options, const nb::object& log) {
    options.interrupt = check_signals;
    options.log = [&](const std::string& line) {
      const nb::gil_scoped_acquire gil;
      log(line);
    };
    const nb::gil_scoped_release released;
    return doctor::check_launch(options);
  });
}

}  // namespace ckpt::python
