#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "base/byte_size.h"
#include "checkpoint/convert/save_as.h"
#include "ckpt/checkpoint/save.h"
#include "module.h"
#include "session.h"

namespace ckpt::python {

void bind_session(nb::module_& m) {
  nb::enum_<ErrorCode>(m, "ErrorCode")
      .value("INVALID", ErrorCode::kInvalid)
      .value("NOT_FOUND", ErrorCode::kNotFound)
      .value("IO", ErrorCode::kIo)
      .value("DAMAGED", ErrorCode::kDamaged)
      .value("VERSION", ErrorCode::kVersion)
      .value("MISMATCH", ErrorCode::kMismatch)
      .value("TIMEOUT", ErrorCode::kTimeout)
      .value("BUSY", ErrorCode::kBusy)
      .value("CHANGED", ErrorCode::kChanged)
      .value("DEVICE", ErrorCode::kDevice)
      .value("INTERRUPTED", ErrorCode::kInterrupted)
      .value("LAUNCH", ErrorCode::kLaunch);
  nb::class_<NameFilter>(m, "NameFilter")
      .def(nb::init<std::vector<std::string>, std::vector<std::string>>());
  const nb::class_<Group> group_class(m, "Group");
  m.def("make_group", make_group, "store"_a.none(), "rank"_a, "size"_a, "timeout"_a.none(),
        "log"_a);
  nb::class_<Session>(m, "Session")
      .def(nb::init<const std::string&, const Group&>())
      .def("set_transport", &Session::set_transport)
      .def_prop_ro("timeout", &Session::timeout)
      .def(
          "barrier", [](Session& self) { self.coordinator().barrier(); }, WithoutGil())
      .def(
          "gather",
          [](Session& self, std::string message) {
            std::vector<std::string> gathered;  // Stays empty except on rank 0.
            self.coordinator().exchange(std::move(message), [&](std::vector<std::string> all) {
              gathered = std::move(all);
              return std::vector<std::string>(1);
            });
            return gathered;
          },
          WithoutGil())
      .def(
          "broadcast",
          [](Session& self, const std::string& message) {
            return self.coordinator().exchange({},
                                               [&](const auto&) { return std::vector{message}; });
          },
          WithoutGil())
      .def(
          "finish", [](Session& self) { self.coordinator().finish(); }, WithoutGil())
      .def(
          "fail",
          [](Session& self, ErrorCode code, const std::string& message) {
            self.coordinator().fail({code, message});
          },
          WithoutGil());
  m.def("format_operation_name", [](const std::string& verb, const Path& path) {
    return format_operation_name(verb, path);
  });
  m.def(
      "save",
      [](State& state, const Path& path, Session& session, const std::string& format, bool compress,
         const NameFilter& filter, int64_t max_shard_bytes, bool drop_tied) {
        save_in_format(std::move(state), path,
                       {format, compress, filter, max_shard_bytes, drop_tied, session.transport()},
                       session.coordinator());
      },
      WithoutGil());
  m.def("parse_byte_size", parse_byte_size);
}

}  // namespace ckpt::python
