// torchkeel.fast._avx2 and _avx512.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "fast/replacement.h"
#include "fast/torch.h"

namespace nb = nanobind;
using namespace torchkeel::fast;

namespace {

std::vector<std::string> names() {
  std::vector<std::string> names;
  for (const Replacement* replacement : Replacement::all()) names.push_back(replacement->name());
  return names;
}

Replacement& named(const std::string& name) {
  for (Replacement* replacement : Replacement::all()) {
    if (replacement->name() == name) return *replacement;
  }
  throw nb::key_error(name.c_str());
}

}  // namespace

// The indirection expands MODULE_NAME before nanobind pastes it into other names.
#define DEFINE_MODULE(name) NB_MODULE(name, module)
DEFINE_MODULE(MODULE_NAME) {
  nb::exception<Mismatch>(module, "Mismatch");
  module.def("attach", attach);
  module.def("is_intel", [] { return __builtin_cpu_is("intel") != 0; });
  module.def("names", names);
  module.def("switch_off", [](const std::string& name) { named(name).set_state(State::kOff); });
  module.def("watch", [](const std::string& name) { named(name).set_state(State::kWatching); });
  module.def("switch_on", [](const std::string& name) { named(name).set_state(State::kOn); });
  module.def("take_work", [](const std::string& name) { return named(name).take_work(); });
}
