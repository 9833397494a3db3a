#include "fast/multiply.h"

#include <memory>
#include <type_traits>

#include "fast/dots.h"
#include "fast/packing.h"
#include "fast/workspace.h"

namespace torchkeel::fast {
namespace {

constexpr Index kStreams = 16;  // that the processor prefetches at once

using Multiply = void (*)(Shape, Matrix, Matrix, const Output&);

// A kernel adds each block of the depth to the result, and each addition rounds. So a product that
// has many blocks is cut into sections, which are summed apart, one tile of the result at a time.
void multiply_in_sections(Multiply multiply, Index section, Shape shape, Matrix a, Matrix b,
                          const Output& output) {
  multiply({shape.rows, shape.columns, std::min(section, shape.depth)}, a, b, output);
  if (shape.depth <= section) return;
  constexpr Index kTallest = 80 * kTileRows, kMostSums = 1 << 18;
  const Index height = std::min(shape.rows, kTallest);
  const Index width = std::min(shape.columns, kMostSums / height / kPanelWidth * kPanelWidth);
  const std::unique_ptr<float[]> sums(new float[height * width]);
  for (Index i = 0; i < shape.rows; i += height) {
    for (Index j = 0; j < shape.columns; j += width) {
      for (Index k = section; k < shape.depth; k += section) {
        const Shape tile{std::min(height, shape.rows - i), std::min(width, shape.columns - j),
                         std::min(section, shape.depth - k)};
        multiply(tile, a.at(i, k), b.at(k, j), {sums.get(), width, output.alpha});
        for (Index row = 0; row < tile.rows; ++row) {
          add_to(output.at(i + row, j).data, &sums[row * width], tile.columns);
        }
      }
    }
  }
}

// Blocks of `b` are packed, and each is used for all the rows of `a`.
template <typename Element>
void multiply_packed(Shape shape, Matrix a, MatrixOf<Element> b, const Output& output,
                     Index deepest = kBlockDepth) {
  const Index depth = even_block(shape.depth, deepest, kLanes);
  const Index widest = cached_floats() / std::max<Index>(depth, 64) / kPanelWidth * kPanelWidth;
  const Index width = even_block(shape.columns, widest, kPanelWidth);
  for (Index j = 0; j < shape.columns; j += width) {
    for (Index k = 0; k < shape.depth; k += depth) {
      const Shape block{shape.rows, std::min(width, shape.columns - j),
                        std::min(depth, shape.depth - k)};
      multiply_panels(block, a.at(0, k), pack(block, b.at(k, j), workspace()),
                      (k ? output.accumulating() : output).at(0, j));
    }
  }
}

// This and the next are for few rows. They read `b` once, in the order that it lies.
void multiply_by_rows(Shape shape, Matrix a, Matrix b, const Output& output) {
  const Index whole = shape.columns / kLanes * kLanes;
  for (Index k = 0; k < shape.depth; k += kStreams) {
    multiply_panels({shape.rows, whole, std::min(kStreams, shape.depth - k)}, a.at(0, k),
                    {b.at(k, 0).data, b.row_stride, kPanelWidth},
                    k ? output.accumulating() : output);
  }
  if (whole < shape.columns) {
    multiply_packed({shape.rows, shape.columns - whole, shape.depth}, a, b.at(0, whole),
                    output.at(0, whole));
  }
}

template <typename Left, typename Right>
void multiply_by_columns(Shape shape, MatrixOf<Left> a, MatrixOf<Right> b, const Output& output) {
  // Several passes over the rows share these columns in the cache.
  const Index width = shape.rows > kDotRows ? 8 * kDotColumns : kDotColumns;
  const Index depth = even_block(shape.depth, kDotDepth, kLanes);
  const bool is_dense = b.column_stride == shape.depth;
  for (Index j = 0; j < shape.columns; j += width) {
    for (Index k = 0; k < shape.depth; k += depth) {
      multiply_dots(
          {shape.rows, std::min(width, shape.columns - j), std::min(depth, shape.depth - k)},
          a.at(0, k), b.at(k, j), (k ? output.accumulating() : output).at(0, j),
          is_dense ? b.at(k * width, j + width).data : nullptr);
    }
  }
}

Matrix with_contiguous_rows(Matrix a, Index rows, Index columns) {
  float* copy = workspace();
  for (Index i = 0; i < rows; ++i) {
    for (Index j = 0; j < columns; ++j) copy[i * columns + j] = *a.at(i, j).data;
  }
  return {copy, columns, 1};
}

template <typename Element>
void multiply_section(Shape shape, Matrix a, MatrixOf<Element> b, const Output& output) {
  const auto is_few = [&](Index count) { return count <= std::min(kFewRows, shape.depth / 8); };
  const auto can_copy = [&](Index count) {
    return is_few(count) && count * shape.depth <= kWorkspaceFloats;
  };
  const bool has_rows = a.column_stride == 1, has_columns = b.row_stride == 1;
  if (has_rows && has_columns && is_few(std::min(shape.rows, shape.columns))) {
    return multiply_by_columns(shape, a, b, output);
  }
  if (has_columns && can_copy(shape.rows)) {
    return multiply_by_columns(shape, with_contiguous_rows(a, shape.rows, shape.depth), b, output);
  }
  const bool reads_rows_once = shape.rows <= kTileRows && b.column_stride == 1;
  if constexpr (std::is_same_v<Element, float>) {
    if (has_rows && shape.columns < kLanes / 2 && can_copy(shape.columns)) {
      b = with_contiguous_rows(b.transposed(), shape.columns, shape.depth).transposed();
      return multiply_by_columns(shape, a, b, output);
    }
    if (reads_rows_once) {
      return multiply_in_sections(multiply_by_rows, 128 * kStreams, shape, a, b, output);
    }
  }
  multiply_packed(shape, a, b, output, reads_rows_once ? kStreams : kBlockDepth);
}

// Where memory keeps up with widening, that is used instead: it doesn't flush subnormals to zero.
template <typename Element>
bool multiply_pairs(Shape shape, MatrixOf<Element> a, MatrixOf<Element> b, const Output& output) {
  if constexpr (kLanes == 16 && std::is_same_v<Element, BFloat16>) {
    const auto pairs = [](MatrixOf<Element> rows) {
      return MatrixOf{reinterpret_cast<const BFloat16Pair*>(rows.data), rows.row_stride / 2, 1};
    };
    if (can_multiply_pairs() && 4 < shape.rows && shape.rows <= kFewRows && a.column_stride == 1 &&
        b.row_stride == 1 && (shape.depth | a.row_stride | b.column_stride) % 2 == 0) {
      multiply_by_columns({shape.rows, shape.columns, shape.depth / 2}, pairs(a),
                          pairs(b.transposed()).transposed(), output);
      return true;
    }
  }
  return false;
}

template <typename Element>
void round_into(const OutputOf<Element>& output, Shape shape, const Output& sums) {
  for (Index i = 0; i < shape.rows; ++i) {
    Element* to = output.at(i, 0).data;
    for_each_vector(shape.columns, [&](Index j, Mask mask) {
      const Vec before = output.beta != 0     ? load(to + j, mask) * output.beta
                         : output.column_bias ? load(output.column_bias + j, mask)
                                              : Vec{};
      store(to + j, load(sums.at(i, j).data, mask) * output.alpha + before, mask);
    });
  }
}

}  // namespace

void multiply(Shape shape, Matrix a, Matrix b, const Output& output) {
  if (shape.rows == 0 || shape.columns == 0) return;
  multiply_in_sections(multiply_section<float>, 256 * kBlockDepth, shape, a, b, output);
}

// One tile of the result at a time is summed in floats, from blocks of `a` that are widened first.
template <SixteenBit Element>
void multiply(Shape shape, MatrixOf<Element> a, MatrixOf<Element> b,
              const OutputOf<Element>& output) {
  if (shape.rows == 0 || shape.columns == 0) return;
  constexpr Index kTallest = 60 * kTileRows, kHalf = kWorkspaceFloats / 2;
  const Index height = std::min(shape.rows, even_block(shape.rows, kTallest, kTileRows));
  const Index longest = kHalf / (height + 2 * kLineFloats) / kBlockDepth * kBlockDepth;
  const Index width = even_block(shape.columns, longest, kPanelWidth);
  const Output sums{workspace(Workspace::kOuter), width + kLineFloats};
  for (Index i = 0; i < shape.rows; i += height) {
    for (Index j = 0; j < shape.columns; j += width) {
      Shape tile{std::min(height, shape.rows - i), std::min(width, shape.columns - j), shape.depth};
      if (!multiply_pairs(tile, a.at(i, 0), b.at(0, j), sums)) {
        for (Index k = 0; k < shape.depth; k += longest) {
          tile.depth = std::min(longest, shape.depth - k);
          multiply_section(tile, widened(a.at(i, k), tile.rows, tile.depth, sums.data + kHalf),
                           b.at(k, j), k ? sums.accumulating() : sums);
        }
      }
      round_into(output.at(i, j), tile, sums);
    }
  }
}

template void multiply(Shape, MatrixOf<Float16>, MatrixOf<Float16>, const OutputOf<Float16>&);
template void multiply(Shape, MatrixOf<BFloat16>, MatrixOf<BFloat16>, const OutputOf<BFloat16>&);

}  // namespace torchkeel::fast
