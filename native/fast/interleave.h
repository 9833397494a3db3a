// Changes a part of contiguous (NCHW) images into vectors whose lanes are planes, and back. In
// between, a kernel needs no masks or shuffles, whatever its strides and the size of its images.
// The part is small enough to stay in the cache.
#pragma once

#include "fast/simd.h"
#include "fast/torch.h"

namespace torchkeel::fast {

// It may reach past the edges of a plane.
struct Rectangle {
  Range rows, columns;

  Index size() const { return rows.size() * columns.size(); }
};

// Only the first kLanes of them are used.
template <typename Float>
struct Planes {
  Float* first;
  Index count, stride;
  Index height, width;
};

// Writes `area.size()` vectors, row by row, with zeros outside the planes. Lanes past the last
// plane repeat it. The same area is prefetched `ahead` floats further on.
void interleave(Planes<const float> from, Rectangle area, Vec* to, Index ahead);

// The reverse, which drops what lies outside the planes.
void deinterleave(const Vec* from, Rectangle area, Planes<float> to, Index ahead);

}  // namespace torchkeel::fast
