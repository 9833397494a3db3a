// Copies a block of a product's right factor into panels of floats.
#pragma once

#include "fast/tiles.h"

namespace torchkeel::fast {

template <typename Element>
void pack_rows(Shape shape, MatrixOf<Element> b, float* packed, Index row_stride,
               Index panel_stride) {
  for (Index k = 0; k < shape.depth; ++k) {
    const Element* row = b.at(k, 0).data;
    for_each_vector(shape.columns, [&](Index j, Mask mask) {
      __builtin_prefetch(row + 4 * b.row_stride + j);
      store(packed + j / kPanelWidth * panel_stride + k * row_stride + j % kPanelWidth,
            load(row + j, mask));
    });
  }
}

template <typename Element>
void pack_columns(Shape shape, MatrixOf<Element> b, float* packed, Index row_stride,
                  Index panel_stride) {
  for (Index j = 0; j < shape.columns; j += kLanes) {
    float* to = packed + j / kPanelWidth * panel_stride + j % kPanelWidth;
    const Index last = std::min<Index>(kLanes, shape.columns - j) - 1;
    for_each_vector(shape.depth, [&](Index k, Mask mask) __attribute__((always_inline)) {
      const Element* column = b.at(k, j).data;
      Vec square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        square[i] = load(column, mask);
        __builtin_prefetch(column + kLanes * b.column_stride, 0, 2);
        if (i < last) column += b.column_stride;
      }
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) store(to + (k + i) * row_stride, square[i]);
    });
  }
}

// `b` has one stride of 1. Its depth and its columns are both rounded up to whole vectors. With a
// panel stride of kPanelWidth, the result is an ordinary matrix.
template <typename Element>
void pack_into(Shape shape, MatrixOf<Element> b, float* packed, Index row_stride,
               Index panel_stride) {
  if (b.column_stride == 1) return pack_rows(shape, b, packed, row_stride, panel_stride);
  pack_columns(shape, b, packed, row_stride, panel_stride);
}

template <typename Element>
Panels pack(Shape shape, MatrixOf<Element> b, float* packed) {
  // Odd, against cache-set conflicts.
  const Index panel_stride = (round_up(shape.depth, kLanes) + 1) * kPanelWidth;
  pack_into(shape, b, packed, kPanelWidth, panel_stride);
  return {packed, kPanelWidth, panel_stride};
}

}  // namespace torchkeel::fast
