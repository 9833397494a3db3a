// torchkeel.gpu_core._native, and the virtual GPU's part of it. Its types are in _native.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "gpu_core/runtime.h"

namespace nb = nanobind;

namespace torchkeel::gpu {

void bind_allocator(nb::module_&);

namespace {

// What the runtime points to must outlive every tensor, and so the interpreter.
template <class T>
T* keep_forever(nb::handle object) {
  return nb::cast<T*>(object.inc_ref());
}

auto events_by_module(int device) {
  std::map<Module, std::vector<std::uint64_t>> events;
  std::uint64_t length = 0;
  for (const Record& record : runtime().allocators.at(device)->history.records) {
    ++length;
    if (record.module) events[record.module].push_back(length);
  }
  return events;
}

// The device, the bytes that were asked for and the site; or -1 and zeros.
std::tuple<int, Bytes, Site> block_at(Address address) {
  int device = 0;
  for (Allocator* allocator : runtime().allocators) {
    if (const Block* block = allocator->find(address))
      return {device, block->requested, block->site};
    ++device;
  }
  return {-1, 0, 0};
}

template <auto field>
void bind_note(nb::module_& module, const std::string& name) {
  module.def(name.c_str(), [](Address address) { return runtime().note_of(address).*field; });
  module.def(("set_" + name).c_str(),
             [](Address address, std::decay_t<decltype(Note{}.*field)> to) {
               Note note = runtime().note_of(address);
               note.*field = to;
               runtime().set_note(address, note);
             });
}

void bind_memory(nb::module_& module) {
  module.def("add_device",
             [](nb::handle each) { runtime().add_device(*keep_forever<Allocator>(each)); });
  module.def("remove_devices", [] {
    runtime().allocators.clear();
    runtime().timeline = nullptr;
  });
  module.def("settle", [] { runtime().settle(); });
  module.def("allocate", [](Bytes size, int device, Stream stream, Module owner) {
    return runtime().allocate_for(owner, size, device, stream);
  });
  module.def("obstacle",
             [] { return std::pair(runtime().obstacle().kind, runtime().obstacle().subject); });
  module.def("free", [](Address address) { runtime().free(address); });
  module.def("block_at", block_at);
  module.def("is_mapped", [](Address address) { return runtime().is_mapped(address); });
  module.def("segments_released", [] { return runtime().segments_released; });

  bind_note<&Note::state>(module, "value_state");
  bind_note<&Note::resident>(module, "resident");
  bind_note<&Note::guessed_extent>(module, "guessed_extent");
  bind_note<&Note::is_being_reduced>(module, "is_being_reduced");
  module.def("resident_bytes", [] { return runtime().resident_bytes; });
  module.def("guessed_blocks", [] { return runtime().guessed_blocks; });
}

void bind_origins(nb::module_& module) {
  module.def("prepare_stacks", [](nb::str own_folder, nb::str starts_backward) {
    runtime().origins.own_folder = own_folder.release().ptr();
    runtime().origins.starts_backward = starts_backward.release().ptr();
  });
  module.def("read_stack", [] { return runtime().origins.read_stack(); });
  module.def("frame_numbers", stacks::frames_of);
  module.def("frame", [](std::uint32_t number) {
    const stacks::Frame frame = stacks::frame(number);
    return std::tuple(nb::steal(frame.filename.to_python()), frame.line,
                      nb::steal(frame.name.to_python()));
  });
  module.def(
      "describe_stack", [](StackId stack, Site site, int role, std::size_t depth, Module owner) {
        runtime().origins.stacks[stack] = {site, static_cast<StackFacts::Role>(role), depth, owner};
      });
  module.def("name_module", [](std::uintptr_t id, Module name) {
    runtime().origins.modules[reinterpret_cast<PyObject*>(id)] = name;
  });
  module.def("forget_module", [](std::uintptr_t id) {
    runtime().origins.modules.erase(reinterpret_cast<PyObject*>(id));
  });
  module.def("claim", [](Address address, Module owner) { runtime().claim(address, owner); });
  module.def("events_by_module", events_by_module);
}

void bind_work(nb::module_& module) {
  module.def("count", [](const std::array<std::uint64_t, 4>& more) {
    runtime().count({more[0], more[1], more[2], more[3]});
  });
  module.def("activity", [] {
    const Activity& a = runtime().activity;
    return std::array{a.kernels, a.backward_kernels, a.bytes_to_host, a.fingerprint};
  });
  module.def("set_timeline",
             [](nb::handle it) { runtime().timeline = keep_forever<Timeline>(it); });
  module.def("time", [](std::uint32_t entry) { runtime().time(entry); });
  module.def("timed_count", [] { return runtime().timed.size(); });
  module.def("timed", [](std::size_t first) {
    const auto& timed = runtime().timed;
    return std::vector(timed.begin() + std::min(first, timed.size()), timed.end());
  });
  module.def("keep_timed", [](std::size_t most) {
    runtime().max_timed = most;
    if (runtime().timed.size() > most) runtime().timed.resize(most);
  });

  module.def("mark_unrepeatable", [] { runtime().mark_unrepeatable(); });
  module.def("pause_memo", [] { ++runtime().memo_pauses; });
  module.def("resume_memo", [] { --runtime().memo_pauses; });
  module.def("forget_memo", [] { ++runtime().memo_changes; });
}

}  // namespace
}  // namespace torchkeel::gpu

NB_MODULE(_native, module) {
  using namespace torchkeel::gpu;
  nb::set_leak_warnings(false);  // they would be printed into the user's program
  bind_allocator(module);
  module.def("core_address", [] {
    return reinterpret_cast<std::uintptr_t>(static_cast<torchkeel::Core*>(&runtime()));
  });
  bind_memory(module);
  bind_origins(module);
  bind_work(module);
}
