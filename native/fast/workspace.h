#pragma once

#include "fast/simd.h"

namespace torchkeel::fast {

inline constexpr Index kWorkspaceFloats = 1 << 19;

// Each thread has two, which are mapped at their first use.
enum class Workspace { kInner, kOuter };

// The calling thread's scratch memory, for the length of one task. Throws std::bad_alloc.
float* workspace(Workspace which = Workspace::kInner);

// How many floats a block may have that is to stay in the second-level cache.
Index cached_floats();

}  // namespace torchkeel::fast
