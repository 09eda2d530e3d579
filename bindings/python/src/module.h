// The parts of libckpt._core. libckpt/_core/*.pyi declare the same names for type checkers.
#pragma once

#include <nanobind/nanobind.h>

namespace ckpt::python {

namespace nb = nanobind;
using namespace nb::literals;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

void bind_state(nb::module_& m);
void bind_session(nb::module_& m);
void bind_background(nb::module_& parent);
void bind_storage(nb::module_& parent);
void bind_source(nb::module_& m);
void bind_mapped_source(nb::module_& m);
void bind_plans(nb::module_& m);
void bind_restore(nb::module_& m);
void bind_doctor(nb::module_& parent);

/// Makes the functions of libckpt._device_library the process's DeviceLibrary.
void register_device_library();

}  // namespace ckpt::python
