// A product on the calling thread: how its operands are cut into blocks for the caches.
#pragma once

#include "fast/matrix.h"

namespace torchkeel::fast {

// So few rows don't pay for packing the other factor, as in generation.
inline constexpr Index kFewRows = 24;

// a * b. Each has one stride of 1, and the depth is not zero.
void multiply(Shape shape, Matrix a, Matrix b, const Output& output);

// The sums are rounded to 16 bits only once.
template <SixteenBit Element>
void multiply(Shape shape, MatrixOf<Element> a, MatrixOf<Element> b,
              const OutputOf<Element>& output);

}  // namespace torchkeel::fast
