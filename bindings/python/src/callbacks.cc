#include "callbacks.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include <utility>

namespace ckpt::python {
namespace {

Error summarize_error(nb::handle exception) {
  const auto [code, message] = nb::cast<std::pair<ErrorCode, std::string>>(
      import_error_attribute("summarize_error")(exception));
  return {code, message};
}

}  // namespace

nb::object import_error_attribute(const char* name) {
  return nb::module_::import_("libckpt._errors").attr(name);
}

SharedObject share_object(nb::object object) {
  return {new nb::object(std::move(object)), [](const nb::object* shared) {
            const nb::gil_scoped_acquire gil;
            delete shared;
          }};
}

RaisedError::RaisedError(nb::python_error& raised)
    : Error(summarize_error(raised.value())),
      exception_(share_object(nb::borrow(raised.value()))) {}

void RaisedError::restore() const { PyErr_SetObject(exception_->type().ptr(), exception_->ptr()); }

}  // namespace ckpt::python
