// Python objects and calls for use by the core, which runs without the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <type_traits>

#include "ckpt/base/error.h"

namespace ckpt::python {

namespace nb = nanobind;

/// Returns the attribute `name` of libckpt._errors. Requires the GIL.
nb::object import_error_attribute(const char* name);

/// A reference that any thread may release. Dereferencing it requires the GIL.
using SharedObject = std::shared_ptr<const nb::object>;
SharedObject share_object(nb::object object);

/// A Python exception as an Error, whose code and message the core sends to the other ranks.
class RaisedError : public Error {
 public:
  explicit RaisedError(nb::python_error& raised);

  /// Sets the original exception as Python's current exception.
  void restore() const;

 private:
  SharedObject exception_;
};

/// The Python exceptions that call_python() converts. The others propagate as nb::python_error.
enum class ConvertedExceptions { kAll, kLibraryErrors };

/// Runs `call` with the GIL, and converts a Python exception to a RaisedError.
template <ConvertedExceptions kConverted = ConvertedExceptions::kAll, class Call>
std::invoke_result_t<Call> call_python(const Call& call) {
  const nb::gil_scoped_acquire gil;
  try {
    return call();
  } catch (nb::python_error& raised) {
    if (kConverted == ConvertedExceptions::kLibraryErrors &&
        !raised.matches(import_error_attribute("Error"))) {
      throw;
    }
    throw RaisedError(raised);
  }
}

}  // namespace ckpt::python
