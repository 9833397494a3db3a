// The inner loop of large products and convolutions. It keeps a tile of the result in registers,
// and adds outer products to it.
#pragma once

#include "fast/matrix.h"

namespace torchkeel::fast {

inline constexpr int kTileRows = 6;
inline constexpr int kTileVectors = kRegisters / 8;
inline constexpr int kPanelWidth = kTileVectors * kLanes;
// Rounding errors grow with the length of a sum, so a longer one is added up in blocks of this.
inline constexpr Index kBlockDepth = 256;

// A matrix in upright strips of kPanelWidth columns. Its rows can be read in whole vectors.
struct Panels {
  const float* data;
  Index row_stride;
  Index panel_stride;
};

// a * b, into the columns of `output` from `position` on, which lies within its first image. The
// depth is at most kBlockDepth.
void multiply_panels(Shape shape, const Matrix& a, const Panels& b, const Output& output,
                     Index position = 0);

}  // namespace torchkeel::fast
