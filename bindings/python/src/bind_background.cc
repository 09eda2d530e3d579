#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "callbacks.h"
#include "ckpt/formats/open.h"
#include "ckpt/manager/manager.h"
#include "manager/remove.h"
#include "module.h"
#include "trees.h"

namespace ckpt::python {
namespace {

// `encode` returns a libckpt._background.SaveInput.
std::function<SaveInput()> make_capture_function(nb::handle encode) {
  return [encode] {
    return call_python([&] {
      const SharedObject captured = share_object(encode());
      SaveInput input{std::move(nb::cast<State&>(captured->attr("core"))),
                      nb::cast<std::vector<TensorId>>(captured->attr("overlapped")),
                      {},
                      captured,
                      nb::cast<bool>(captured->attr("uses_device_memory"))
                          ? SnapshotLocation::kDevice
                          : SnapshotLocation::kHost,
                      nb::cast<NameFilter>(captured->attr("name_filter"))};
      if (input.overlapped.empty()) return input;
      input.find_changed = [captured] {
        return call_python(
            [&] { return nb::cast<std::optional<TensorId>>(captured->attr("find_changed")()); });
      };
      return input;
    });
  };
}

// `restore` takes the path, and a function to which it passes the restored and the missing names of
// its plan.
Manager::Restorer make_restorer(nb::handle restore) {
  return [restore](const Path& path, const Group& /*group*/, const auto& check) {
    call_python([&] {
      restore(path, nb::cpp_function([&](const nb::list& restored, const nb::list& missing) {
                RestoreReport report;
                for (const nb::handle name : restored) report.restored.push_back(from_str(name));
                for (const nb::handle name : missing) report.missing.push_back(from_str(name));
                check(report);
              }));
    });
  };
}

LogFunction make_log_function(const char* level) {
  return [level](const std::string& message) {
    call_python(
        [&] { nb::module_::import_("logging").attr("getLogger")("libckpt").attr(level)(message); });
  };
}

RemovalLog make_removal_log() { return {make_log_function("info"), make_log_function("warning")}; }

void bind_manager(nb::module_& m) {
  nb::class_<Manager>(m, "Manager")
      .def(
          "__init__",
          [](Manager* self, const Path& directory, std::optional<int64_t> keep,
             std::optional<int64_t> keep_every, std::string best, bool maximize, bool reuse,
             bool compress, int64_t max_snapshot_bytes) {
            const auto mode = maximize ? Retention::Mode::kMax : Retention::Mode::kMin;
            new (self) Manager(directory, {.retention = {keep, keep_every, std::move(best), mode},
                                           .reuse = reuse,
                                           .compress = compress,
                                           .max_snapshot_bytes = max_snapshot_bytes,
                                           .log_info = make_log_function("info")});
          },
          "directory"_a, "keep"_a.none(), "keep_every"_a.none(), "best"_a, "maximize"_a, "reuse"_a,
          "compress"_a, "max_snapshot_bytes"_a)
      .def("set_ranks", &Manager::set_group)
      .def(
          "save",
          [](Manager& self, int64_t step, nb::handle encode, const Metrics& metrics) {
            return self.save(step, make_capture_function(encode), metrics);
          },
          WithoutGil())
      .def("wait", &Manager::wait, WithoutGil())
      .def(
          "restore_latest",
          [](Manager& self, nb::handle restore) {
            return self.restore_latest(make_restorer(restore));
          },
          WithoutGil())
      .def(
          "restore",
          [](Manager& self, int64_t step, nb::handle restore) {
            self.restore(step, make_restorer(restore));
          },
          WithoutGil())
      .def("should_stop", &Manager::should_stop, WithoutGil())
      .def("report_failure", &Manager::report_failure, WithoutGil())
      .def("close", &Manager::close, WithoutGil())
      .def("path", &Manager::path)
      .def("steps", &Manager::steps, WithoutGil())
      .def("metrics", &Manager::metrics, WithoutGil())
      .def("best_step", &Manager::best_step, WithoutGil());
}

}  // namespace

void bind_background(nb::module_& parent) {
  nb::module_ m = parent.def_submodule("background");
  nb::class_<PendingSave>(m, "PendingSave")
      .def(
          "wait_for",
          [](const PendingSave& self, double seconds) { return self.wait_for(Seconds(seconds)); },
          WithoutGil())
      .def("result", &PendingSave::result, WithoutGil())
      .def("wait_copied", &PendingSave::wait_copied, WithoutGil());
  m.def(
      "save_async",
      [](nb::handle encode, const Path& path, const Group& group, bool compress,
         int64_t max_snapshot_bytes) {
        return save_async(make_capture_function(encode), path, group,
                          {{.compress = compress}, max_snapshot_bytes});
      },
      WithoutGil());
  m.def("overlappable_tensors", find_overlappable_tensors);
  m.def("shield_worker", shield_worker);
  m.def("current", get_background_save);
  m.def("wait", wait_for_background_save, WithoutGil());
  m.def("cancel", cancel_background_save, WithoutGil());
  m.def(
      "remove_checkpoint", [](const Path& path) { remove_checkpoint(path, make_removal_log()); },
      WithoutGil());
  m.def(
      "remove_stale_files",
      [](const Path& directory) { remove_stale_files(directory, make_removal_log()); },
      WithoutGil());
  bind_manager(m);
  register_device_library();
}

}  // namespace ckpt::python
