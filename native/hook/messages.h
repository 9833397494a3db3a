// What we say when memory runs out. It is composed here because the thread may have no Python.
#pragma once

#include <string>

#include "heap/heap.h"

namespace torchkeel {

std::string describe(const Shortage& shortage);
void warn_host_is_short(std::size_t available);

}  // namespace torchkeel
