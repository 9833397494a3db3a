// torchkeel.cpu._native. Its types are in _native.pyi.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "hook/c10.h"
#include "hook/hook.h"
#include "python/bindings.h"
#include "python/termination.h"

namespace nb = nanobind;
using namespace torchkeel;

namespace {

void set_idle_seconds(std::optional<double> seconds) {
  std::optional<Clock::duration> delay;
  if (seconds) delay = duration_cast<Clock::duration>(std::chrono::duration<double>(*seconds));
  hook::heap().set_idle_delay(delay);
}

bool use_plugin(Address allocate, Address free, bool free_takes_device, bool cached) {
  constexpr int device = 0;
  constexpr void* queue = nullptr;
  Plugin plugin{.allocate = {}, .free = {}, .cached = cached};
  plugin.allocate = [=](std::size_t size) {
    return reinterpret_cast<void* (*)(std::size_t, int, void*)>(allocate)(size, device, queue);
  };
  plugin.free = [=](void* pointer, std::size_t size) {
    if (free_takes_device) {
      reinterpret_cast<void (*)(void*, std::size_t, int, void*)>(free)(pointer, size, device,
                                                                       queue);
    } else {
      reinterpret_cast<void (*)(void*, std::size_t, void*)>(free)(pointer, size, queue);
    }
  };
  return hook::heap().set_plugin(std::move(plugin));
}

}  // namespace

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // they would be printed into the user's program
  nb::exception<c10::Mismatch>(module, "Mismatch");

  module.def("attach", hook::attach);
  module.def("activate", hook::activate);
  module.def("detach", hook::detach);
  module.def("trial_blocks", hook::trial_blocks);
  module.attr("ALIGNMENT") = kAlignment;
  module.attr("MAX_REQUEST") = kMaxRequest;

  module.def("empty_caches", hook::empty_caches, WithoutGil());
  module.def("set_idle_seconds", set_idle_seconds, nb::arg().none());
  module.def("use_plugin", use_plugin);
  module.def("use_pages", [] { return hook::heap().set_plugin(std::nullopt); });
  module.def("check_invariants", [] { hook::heap().check(); });

  module.def("postpone_termination", termination::postpone);
  module.def("wait_for_termination", termination::wait, WithoutGil());
  module.def("resume_termination", termination::resume);

  bind_statistics(module);
  bind_limits(module);
  bind_history(module);
}
