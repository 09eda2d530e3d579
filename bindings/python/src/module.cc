#include "module.h"

#include "base/caller.h"
#include "base/cancellation.h"
#include "callbacks.h"
#include "session.h"

namespace ckpt::python {
namespace {

void translate_exception(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const RaisedError& error) {
    error.restore();
  } catch (const Error& error) {
    const nb::object type = import_error_attribute("ERRORS_BY_CODE")[nb::cast(error.code())];
    PyErr_Format(type.ptr(), "%s", error.what());
  }
}

}  // namespace
}  // namespace ckpt::python

NB_MODULE(_core, m) {  // NOLINT(performance-unnecessary-value-param): the macro declares it.
  using namespace ckpt::python;
  ckpt::current_caller = ckpt::Caller::kPython;
  ckpt::set_default_cancellation_poll([] {
    if (PyGILState_GetThisThreadState() != nullptr) check_signals();  // Only on Python's threads.
  });
  nb::register_exception_translator(translate_exception);
  bind_state(m);
  bind_session(m);
  bind_background(m);
  bind_storage(m);
  bind_source(m);
  bind_mapped_source(m);
  bind_plans(m);
  bind_restore(m);
  bind_doctor(m);
}
