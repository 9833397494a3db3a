#pragma once

#include <nanobind/nanobind.h>

namespace torchkeel {

// For calls that may wait for the heap's locks, or for the kernel.
using WithoutGil = nanobind::call_guard<nanobind::gil_scoped_release>;

void bind_statistics(nanobind::module_& module);
void bind_limits(nanobind::module_& module);
void bind_history(nanobind::module_& module);

}  // namespace torchkeel
