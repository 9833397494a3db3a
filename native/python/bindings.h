#pragma once

#include <nanobind/nanobind.h>

#include "python/without_gil.h"

namespace torchkeel {

void bind_statistics(nanobind::module_& module);
void bind_limits(nanobind::module_& module);
void bind_history(nanobind::module_& module);

}  // namespace torchkeel
