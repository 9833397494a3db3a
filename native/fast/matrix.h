// The operands of a product.
#pragma once

#include <limits>

#include "fast/float16.h"

namespace torchkeel::fast {

struct Shape {
  Index rows;
  Index columns;
  Index depth;

  Index volume() const { return rows * columns * depth; }
};

template <typename Element>
struct MatrixOf {
  const Element* data;
  Index row_stride;
  Index column_stride;

  MatrixOf at(Index row, Index column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
  MatrixOf transposed() const { return {data, column_stride, row_stride}; }
};

// Becomes `alpha * product + beta * itself`. If beta is zero, it is not read, and a bias is added.
template <typename Element>
struct OutputOf {
  Element* data;
  Index row_stride;
  float alpha = 1;
  float beta = 0;
  const Element* column_bias = nullptr;  // a linear layer's
  const Element* row_bias = nullptr;     // a convolution's
  // A convolution's columns run through several images, which lie apart.
  Index image_columns = std::numeric_limits<Index>::max();
  Index image_stride = 0;

  OutputOf at(Index row, Index column) const {
    OutputOf moved = *this;
    moved.data += row * row_stride + column;
    if (column_bias) moved.column_bias += column;
    if (row_bias) moved.row_bias += row;
    return moved;
  }
  // For the later blocks of a sum.
  OutputOf accumulating() const {
    return {data, row_stride, alpha, 1, nullptr, nullptr, image_columns, image_stride};
  }
};

using Matrix = MatrixOf<float>;
using Output = OutputOf<float>;

// Copies a block of `from`, which has one stride of 1, as floats in the same order.
template <typename Element>
Matrix widened(MatrixOf<Element> from, Index rows, Index columns, float* to) {
  if (from.column_stride != 1) return widened(from.transposed(), columns, rows, to).transposed();
  const Index stride = columns < kLanes ? columns : odd_lines(columns);
  for (Index i = 0; i < rows; ++i) {
    for_each_vector(columns, [&](Index j, Mask mask) {
      store(to + i * stride + j, load(from.at(i, j).data, mask));
    });
  }
  return {to, stride, 1};
}

}  // namespace torchkeel::fast
