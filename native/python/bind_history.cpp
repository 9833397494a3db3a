#include <nanobind/stl/vector.h>

#include "hook/hook.h"
#include "python/bindings.h"
#include "python/stacks.h"

namespace nb = nanobind;

namespace torchkeel {
namespace {

constexpr const char* kActionNames[] = {"allocate", "free", "gain", "loss", "out_of_memory"};

nb::list rows(const auto& items, auto row) {
  nb::list result;
  for (const auto& item : items) result.append(row(item));
  return result;
}

nb::object text(const stacks::Text& copy) {
  PyObject* string = copy.to_python();
  if (!string) throw nb::python_error();
  return nb::steal(string);
}

nb::tuple lifetime_row(const Lifetime& block) {
  return nb::make_tuple(block.allocation.address, block.allocation.requested, block.stack,
                        block.time_us, block.free_stack, block.freed_us, block.stream);
}

nb::dict history_dict(const History& history) {
  const nb::list actions = rows(kActionNames, [](const char* name) { return nb::str(name); });
  const stacks::Table table = stacks::table();
  nb::dict result;
  result["events"] = rows(history.events, [&](const Event& e) {
    return nb::make_tuple(actions[static_cast<int>(e.action)], e.address, e.size, e.stack,
                          e.time_us, e.available, e.stream);
  });
  result["dropped_events"] = history.dropped_events;
  result["live"] = rows(history.live, lifetime_row);
  result["held_at_peak"] = rows(history.held_at_peak, lifetime_row);
  result["peak"] = nb::make_tuple(history.peak.time_us, history.peak.allocated,
                                  history.peak.reserved, history.max_reserved);
  result["frames"] = rows(table.frames, [](const stacks::Frame& frame) {
    return nb::make_tuple(text(frame.filename), frame.line, text(frame.name));
  });
  result["stacks"] = table.stacks;
  return result;
}

nb::dict state(bool with_events) {
  const HeapState state = hook::heap().state(with_events);
  nb::dict result;
  result["segments"] = rows(state.segments, [](const Segment& segment) {
    return nb::make_tuple(segment.range.begin, segment.range.size(),
                          segment.pool == Pool::small ? "small" : "large");
  });
  result["allocations"] = rows(state.allocations, [](const Allocation& allocation) {
    return nb::make_tuple(allocation.address, allocation.requested);
  });
  result["expandable"] = state.expandable;
  result["history"] = state.history ? nb::object(history_dict(*state.history)) : nb::none();
  return result;
}

void record(std::size_t max_events, bool allocation_stacks, bool free_stacks, bool clear) {
  hook::heap().record(RecordingOptions{max_events, clear,
                                       allocation_stacks ? stacks::capture : nullptr,
                                       free_stacks ? stacks::capture : nullptr});
}

}  // namespace

void bind_history(nb::module_& module) {
  module.def("record", record, WithoutGil());
  module.def("stop_recording", [] { hook::heap().record(std::nullopt); }, WithoutGil());
  module.def("stop_capturing_stacks", stacks::stop_capturing);
  module.def("set_current_stream", set_current_stream);
  module.def("state", state);
}

}  // namespace torchkeel
