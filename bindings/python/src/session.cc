#include "session.h"

#include <nanobind/stl/string.h>

#include <utility>

#include "callbacks.h"
#include "checkpoint/adapters.h"
#include "distributed/job_store.h"
#include "trees.h"

namespace ckpt::python {
namespace {

class C10dStore final : public JobStore {
 public:
  explicit C10dStore(nb::object store) : store_(share_object(std::move(store))) {}

  void set(const std::string& key, const std::string& value) override {
    call_store([&] { store_->attr("set")(key, to_bytes(value)); });
  }

  int64_t add(const std::string& key, int64_t amount) override {
    return call_store([&] { return nb::cast<int64_t>(store_->attr("add")(key, amount)); });
  }

  void remove(const std::string& key) override {
    call_store([&] { store_->attr("delete_key")(key); });
  }

 private:
  static nb::bytes to_bytes(const std::string& text) { return nb::bytes(text.data(), text.size()); }

  std::string compare_set(const std::string& key, const std::string& expected,
                          const std::string& desired) override {
    return call_store([&] {
      const nb::bytes value(
          store_->attr("compare_set")(key, to_bytes(expected), to_bytes(desired)));
      return std::string(value.c_str(), value.size());
    });
  }

  template <class Function>
  static std::invoke_result_t<Function> call_store(const Function& function) {
    const nb::gil_scoped_acquire gil;
    try {
      return function();
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) throw;
      throw_store_unreachable(from_str(nb::str(error.value())));
    }
  }

  SharedObject store_;
};

class PythonTransport final : public Transport {
 public:
  explicit PythonTransport(nb::object transport) : transport_(std::move(transport)) {}

  void open() override {
    const nb::gil_scoped_acquire gil;
    transport_.attr("open")();
  }

  void pass(int to, std::span<std::byte> out, int from, std::span<std::byte> in) override {
    const nb::gil_scoped_acquire gil;
    try {
      transport_.attr("send_receive")(to, to_memoryview(out), from, to_memoryview(in),
                                      kTransportTag);
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_ConnectionError)) throw;
      throw_transport_error(to, from, from_str(nb::str(error.value())));
    }
  }

 private:
  static nb::object to_memoryview(std::span<std::byte> bytes) {
    constexpr int kWritable = 0x200;  // PyBUF_WRITE
    return nb::steal(PyMemoryView_FromMemory(reinterpret_cast<char*>(bytes.data()),
                                             std::ssize(bytes), kWritable));
  }

  nb::object transport_;
};

}  // namespace

void Session::set_transport(nb::object transport) {
  transport_ = std::make_unique<PythonTransport>(std::move(transport));
}

void check_signals() {
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

Group make_group(nb::object store, int rank, int size, std::optional<double> timeout,
                 nb::object log) {
  const auto owner = std::make_shared<C10dStore>(std::move(store));
  return {.store = owner.get(),
          .rank = rank,
          .size = size,
          .timeout = timeout ? Seconds(*timeout) : get_default_timeout(),
          .log = [log = share_object(std::move(log))](
                     const std::string& line) { call_python([&] { (*log)(line); }); },
          .interrupt = check_signals,
          .owner = owner};
}

Session::Session(const std::string& operation, const Group& group)
    : timeout_(clamp_transport_timeout(group.timeout)) {
  const nb::gil_scoped_release released;
  coordinator_ = create_coordinator(group, operation);
}

}  // namespace ckpt::python
