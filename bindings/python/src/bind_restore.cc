// The restore driver, served by an adapter that is written in Python.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "base/dtype_table.h"
#include "callbacks.h"
#include "checkpoint/adapters.h"
#include "checkpoint/casts.h"
#include "checkpoint/restore_driver.h"
#include "module.h"
#include "planning/restore/load_hooks.h"
#include "session.h"
#include "state/wrappers.h"
#include "trees.h"

namespace ckpt::python {
namespace {

// Other exceptions, such as KeyboardInterrupt, must reach the caller unchanged.
constexpr auto kLibraryErrors = ConvertedExceptions::kLibraryErrors;

nb::list to_strs(const std::vector<std::string>& names) {
  nb::list list;
  for (const std::string& name : names) list.append(to_str(name));
  return list;
}

nb::tuple convert_report(const RestoreReport& report) {
  return nb::make_tuple(to_strs(report.restored), to_strs(report.missing),
                        to_strs(report.unexpected), to_strs(report.skipped));
}

RestoreReport convert_corrections(const nb::object& corrections) {
  const auto read_names = [&](const char* attribute) {
    std::vector<std::string> names;
    for (const nb::handle name : nb::list(corrections.attr(attribute))) {
      names.push_back(from_str(name));
    }
    return names;
  };
  return {{}, read_names("missing"), read_names("unexpected"), read_names("skipped")};
}

// Forwards to a libckpt._adapter.RestoreAdapter.
class PythonRestoreAdapter final : public RestoreAdapter {
 public:
  PythonRestoreAdapter(nb::handle adapter, const State& target)
      : adapter_(adapter), target_(target) {}

  void allocate_tensors(const RestorePlan& plan, const TensorReader& read) override {
    call_python<kLibraryErrors>([&] {
      const auto read_tensors = [&](const State& targets, const nb::list& reads) {
        const std::vector<TensorCopy> copies = to_copies(reads);
        const nb::gil_scoped_release released;
        read(targets, copies);
      };
      adapter_.attr("allocate_tensors")(get_changes(plan), nb::cpp_function(read_tensors));
    });
  }

  RestoreReport prepare_changes(const RestorePlan& plan) override {
    return call_python<kLibraryErrors>(
        [&] { return convert_corrections(adapter_.attr("prepare_changes")(get_changes(plan))); });
  }

  void roll_back() override {
    call_python<kLibraryErrors>([&] { adapter_.attr("roll_back")(); });
  }

  void mark_written(std::span<const TensorCopy> copies) override {
    call_python<kLibraryErrors>([&] {
      nb::list ids;
      for (const TensorCopy& copy : copies) ids.append(copy.target);
      adapter_.attr("mark_written")(ids);
    });
  }

  View allocate_staging(Device device, int64_t byte_count) override {
    return call_python<kLibraryErrors>([&] {
      const nb::object address = adapter_.attr("allocate_staging")(device.index, byte_count);
      return View::make_dense(reinterpret_cast<void*>(nb::cast<uintptr_t>(address)),
                              Box::from_shape({byte_count}), 1, device);
    });
  }

  void convert_regions(std::span<const CastRegion> regions) override {
    call_python<kLibraryErrors>([&] {
      nb::list items;
      for (const CastRegion& region : regions) {
        const Dims& origin = target_.tensors[region.target].views[region.view_index].box.offset;
        Dims offset = region.box.offset;
        for (size_t dim = 0; dim < offset.size(); ++dim) offset[dim] -= origin[dim];
        items.append(nb::make_tuple(region.target, region.view_index, offset, region.box.shape,
                                    region.saved_dtype.name, region.staging_offset));
      }
      adapter_.attr("convert_regions")(items);
    });
  }

  RestoreReport apply_changes() override {
    return call_python<kLibraryErrors>(
        [&] { return convert_corrections(adapter_.attr("apply_changes")()); });
  }

 private:
  static nb::object get_changes(const RestorePlan& plan) {
    return nb::cast(&plan.changes, nb::rv_policy::reference);
  }

  nb::handle adapter_;
  const State& target_;
};

nb::tuple restore_with_adapter(Source& source, const State& target, Session& session,
                               const MatchOptions& options, bool always_share,
                               nb::handle python_adapter, nb::handle check) {
  RestoreRequest request{source, target, options, {session.transport(), always_share}};
  if (!check.is_none()) {
    request.check = [check](const RestoreReport& report) {
      call_python<kLibraryErrors>(
          [&] { check(to_strs(report.restored), to_strs(report.missing)); });
    };
  }
  PythonRestoreAdapter adapter(python_adapter, target);
  RestoreReport report;
  {
    const nb::gil_scoped_release released;
    report = run_restore(request, adapter, session.coordinator());
  }
  return convert_report(report);
}

// `substitute` maps a name to its new name, or to None if it has no match.
void add_regex_rename(MatchOptions& options, const nb::str& pattern, nb::object substitute) {
  options.rename_regex.push_back(
      {.pattern = from_str(pattern),
       .substitute = [function = share_object(std::move(substitute))](const std::string& name) {
         return call_python([&]() -> std::optional<std::string> {
           const nb::object result = (*function)(to_str(name));
           if (result.is_none()) return std::nullopt;
           return from_str(result);
         });
       }});
}

void bind_restore_options(nb::module_& m) {
  nb::enum_<PerRankPolicy>(m, "PerRankPolicy")
      .value("RANK0", PerRankPolicy::kRank0)
      .value("SKIP", PerRankPolicy::kSkip);
  nb::class_<MatchOptions>(m, "RestoreOptions")
      .def(nb::init())
      .def_rw("strict", &MatchOptions::strict)
      .def_rw("cast", &MatchOptions::cast)
      .def_rw("select", &MatchOptions::select)
      .def_rw("include", &MatchOptions::include)
      .def_rw("exclude", &MatchOptions::exclude)
      .def_rw("rename", &MatchOptions::rename)
      .def("add_regex_rename", add_regex_rename)
      .def_rw("per_rank", &MatchOptions::per_rank)
      .def_prop_rw(
          "local_device", [](const MatchOptions& self) { return self.local_device.index; },
          [](MatchOptions& self, int index) { self.local_device = {index}; });
}

// Rules of the core that the adapter applies to values which the core cannot access.
void bind_restore_rules(nb::module_& m) {
  nb::enum_<HookKind>(m, "HookKind", nb::is_arithmetic())
      .value("NONE", HookKind::kNone)
      .value("UPGRADE", HookKind::kUpgrade)
      .value("OBSERVER", HookKind::kObserver)
      .value("TRANSFORM", HookKind::kTransform);
  m.def("check_cast_value", [](double value, const std::string& dtype, const nb::str& name) {
    check_cast_value(value, find_dtype(dtype).value_or(DType{dtype}), from_str(name));
  });
  m.def("strip_wrapper_levels",
        [](const nb::str& key) { return to_str(strip_wrappers(from_str(key))); });
  m.def("normalize_generator_key", normalize_generator_key);
  m.def("select_generator_states", [](size_t state_count, const std::vector<int>& ordinals) {
    std::vector<Device> gpus;
    gpus.reserve(ordinals.size());
    for (const int ordinal : ordinals) gpus.push_back({ordinal});
    return select_generator_states(state_count, gpus);
  });
}

}  // namespace

void bind_restore(nb::module_& m) {
  bind_restore_options(m);
  bind_restore_rules(m);
  m.def("run_restore", restore_with_adapter, "source"_a, "target"_a, "session"_a, "options"_a,
        "always_share"_a, "adapter"_a, "check"_a.none());
  // A restore plan without the driver, for reading this rank's values into new tensors.
  nb::class_<Restore>(m, "Restore")
      .def_prop_ro("changes", [](const Restore& self) { return &self.plan().changes; })
      .def("get_report", [](const Restore& self) { return convert_report(self.plan().report); })
      .def("read", [](Restore& self, const State& targets, const nb::list& reads) {
        const std::vector<TensorCopy> copies = to_copies(reads);
        const nb::gil_scoped_release released;
        self.read(targets, copies, /*collective=*/false);
      });
  m.def(
      "plan_restore",
      [](Source& source, const State& target, Session& session, const MatchOptions& options) {
        return std::make_unique<Restore>(source, target, options, session.coordinator());
      },
      WithoutGil());
}

}  // namespace ckpt::python
