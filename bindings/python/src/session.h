#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <optional>
#include <string>

#include "ckpt/distributed/coordinator.h"
#include "distributed/transport.h"

namespace ckpt::python {

namespace nb = nanobind;

/// Raises a pending KeyboardInterrupt. Call it without the GIL.
void check_signals();

/// Returns a thread-safe Group over a c10d Store, which is None if `size` is 1.
Group make_group(nb::object store, int rank, int size, std::optional<double> timeout,
                 nb::object log);

/// One collective operation. Call its coordinator without the GIL.
class Session {
 public:
  Session(const std::string& operation, const Group& group);

  [[nodiscard]] Coordinator& coordinator() const { return *coordinator_; }

  /// The timeout of the transport's waits, in seconds.
  [[nodiscard]] double timeout() const { return timeout_.count(); }

  /// `transport` has open() and send_receive(destination, outgoing, source, incoming, tag). The
  /// latter takes two memoryviews, and raises ConnectionError if the process group fails.
  void set_transport(nb::object transport);
  [[nodiscard]] Transport* transport() const { return transport_.get(); }

 private:
  Seconds timeout_;
  std::unique_ptr<Transport> transport_;
  std::unique_ptr<Coordinator> coordinator_;
};

}  // namespace ckpt::python
