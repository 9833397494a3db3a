// The inner loop of products that are short on one side, and of convolutions' weight gradients.
#pragma once

#include "fast/matrix.h"

namespace torchkeel::fast {

inline constexpr int kDotRows = kRegisters == 32 ? 6 : 4;
inline constexpr int kDotColumns = kRegisters == 32 ? 4 : 3;
// Each lane has its own sum, so these are as accurate as outer products of a far smaller depth.
inline constexpr Index kDotDepth = 128 * kLanes;

// a * b, by dot products: the rows of `a` and the columns of `b` are contiguous. `output` has no
// images or row bias, and the depth is at most kDotDepth. `a` has floats, or pairs as `b` does.
//
// If `ahead` is not null, as many bytes as `b` has are prefetched from there on.
template <typename Left, typename Right>
void multiply_dots(Shape shape, MatrixOf<Left> a, MatrixOf<Right> b, const Output& output,
                   const void* ahead = nullptr);

}  // namespace torchkeel::fast
