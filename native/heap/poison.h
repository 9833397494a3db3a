// Tells AddressSanitizer which cached bytes are dead. Without it, these do nothing.
#pragma once

#include "heap/types.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, size) ((void)(address), (void)(size))
#define ASAN_UNPOISON_MEMORY_REGION(address, size) ((void)(address), (void)(size))
#endif

namespace torchkeel {

inline void poison(Range range) {
  ASAN_POISON_MEMORY_REGION(reinterpret_cast<void*>(range.begin), range.size());
}

inline void unpoison(Range range) {
  ASAN_UNPOISON_MEMORY_REGION(reinterpret_cast<void*>(range.begin), range.size());
}

}  // namespace torchkeel
