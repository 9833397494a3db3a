#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "hook/hook.h"
#include "hook/messages.h"
#include "python/bindings.h"

namespace nb = nanobind;

namespace torchkeel {
namespace {

using CgroupRow = std::tuple<std::string, int, std::size_t>;
using HostRow = std::tuple<std::string, std::size_t, std::vector<CgroupRow>>;

HostMemory host_from(const HostRow& row) {
  const auto& [meminfo_path, total, cgroups] = row;
  HostMemory host{meminfo_path, total, {}};
  for (const auto& [directory, version, bytes] : cgroups) {
    host.cgroups.push_back({directory, version, bytes});
  }
  return host;
}

nb::handle python_observer;  // kept for good, since another thread may be about to call it

void notify_python(const Shortage& shortage) {
  thread_local bool notifying = false;  // an observer may run out of memory itself
  if (notifying || !Py_IsInitialized()) return;
  notifying = true;
  const nb::gil_scoped_acquire gil;
  try {
    python_observer(shortage.requested, shortage.allocated, shortage.host_available.value_or(0));
  } catch (nb::python_error& error) {
    error.discard_as_unraisable(python_observer);
  }
  notifying = false;
}

void adopt(Address address, std::size_t size) {
  if (size == 0 || size >= kMaxRequest || address % kAlignment != 0) {
    throw nb::value_error("only an aligned block that isn't empty can be adopted");
  }
  try {
    hook::heap().adopt({address, size});
  } catch (const Shortage& shortage) {
    if (python_observer) notify_python(shortage);
    const nb::object type = nb::module_::import_("torch").attr("OutOfMemoryError");
    PyErr_SetString(type.ptr(), describe(shortage).c_str());
    throw nb::python_error();
  }
}

}  // namespace

void bind_limits(nb::module_& module) {
  module.def(
      "set_limit",
      [](std::optional<std::size_t> bytes, std::string origin) {
        hook::heap().set_limit({bytes, std::move(origin)});
      },
      nb::arg().none(), nb::arg(), WithoutGil());
  module.def("adopt", adopt);
  module.def("disown", [](Address address) { hook::heap().disown(address); });
  module.def("watch_host", [](const HostRow& host, bool enforced) {
    hook::heap().set_host_policy({host_from(host), enforced, warn_host_is_short});
  });
  module.def("host_available", [](const HostRow& host) { return host_from(host).available(); });
  module.def("set_shortage_observer", [](nb::callable observer) {
    python_observer = observer.release();
    hook::set_shortage_observer(notify_python);
  });
}

}  // namespace torchkeel
