#pragma once

#include "fast/matrix.h"

namespace torchkeel::fast {

// Multiply-adds that pay for waking a thread.
inline constexpr Index kProductGrain = 1 << 19;

// The time that a product takes, in multiply-adds. With few rows, that is the time to read `b`.
inline Index product_work(Shape shape) {
  return std::max<Index>(shape.rows, 16) * shape.columns * shape.depth;
}

// a * b, on PyTorch's threads. No size is zero, and each matrix has one stride of 1.
template <typename Element>
void gemm(Shape shape, MatrixOf<Element> a, MatrixOf<Element> b, OutputOf<Element> output);

}  // namespace torchkeel::fast
