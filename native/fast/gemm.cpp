#include "fast/gemm.h"

#include <memory>

#include "fast/torch.h"
#include "fast/workspace.h"

namespace torchkeel::fast {
namespace {

constexpr Index kStreams = 16;  // that the processor prefetches at once

void pack_rows(Shape shape, Matrix b, float* packed, Index panel_stride) {
  for (Index k = 0; k < shape.depth; ++k) {
    const float* row = b.at(k, 0).data;
    for_each_vector(shape.columns, [&](Index j, Mask mask) {
      __builtin_prefetch(row + 4 * b.row_stride + j);
      store(packed + j / kPanelWidth * panel_stride + k * kPanelWidth + j % kPanelWidth,
            load(row + j, mask));
    });
  }
}

// Writes whole squares, so up to kLanes - 1 rows past the depth.
void pack_columns(Shape shape, Matrix b, float* packed, Index panel_stride) {
  for (Index j = 0; j < shape.columns; j += kLanes) {
    float* to = packed + j / kPanelWidth * panel_stride + j % kPanelWidth;
    const Index last = std::min<Index>(kLanes, shape.columns - j) - 1;
    for (Index k = 0; k < shape.depth; k += kLanes) {
      const Mask mask = first_lanes(shape.depth - k);
      const float* column = b.at(k, j).data;
      Vec square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        square[i] = load(column, mask);
        __builtin_prefetch(column + kLanes * b.column_stride, 0, 2);
        if (i < last) column += b.column_stride;
      }
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) store(to + (k + i) * kPanelWidth, square[i]);
    }
  }
}

void add_to(float* totals, const float* sums, Index count) {
  for (Index i = 0; i < count; ++i) totals[i] += sums[i];
}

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

// The general case: blocks of `b` are packed to fit the second-level cache.
void multiply_packed(Shape shape, Matrix a, Matrix b, const Output& output) {
  const Index depth = round_up(ceil_div(shape.depth, ceil_div(shape.depth, kBlockDepth)), kLanes);
  const Index panel_stride = (depth + 1) * kPanelWidth;  // odd, against cache-set conflicts
  const Index widest = cached_floats() / std::max<Index>(depth, 64) / kPanelWidth * kPanelWidth;
  const Index width =
      round_up(ceil_div(shape.columns, ceil_div(shape.columns, widest)), kPanelWidth);
  const auto pack = b.column_stride == 1 ? pack_rows : pack_columns;
  float* packed = workspace();
  for (Index j = 0; j < shape.columns; j += width) {
    for (Index k = 0; k < shape.depth; k += depth) {
      const Shape block{shape.rows, std::min(width, shape.columns - j),
                        std::min(depth, shape.depth - k)};
      pack(block, b.at(k, j), packed, panel_stride);
      multiply_panels(block, a.at(0, k), {packed, kPanelWidth, panel_stride},
                      (k ? output.accumulating() : output).at(0, j));
    }
  }
}

// Few rows, as in generation, don't pay for packing. `b` is read once, in the order that it lies.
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

void multiply_by_columns(Shape shape, Matrix a, Matrix b, const Output& output) {
  constexpr Index kDepth = kBlockDepth * kLanes / 2, kColumns = 8;
  for (Index j = 0; j < shape.columns; j += kColumns) {
    for (Index k = 0; k < shape.depth; k += kDepth) {
      multiply_dots(
          {shape.rows, std::min(kColumns, shape.columns - j), std::min(kDepth, shape.depth - k)},
          a.at(0, k), b.at(k, j), (k ? output.accumulating() : output).at(0, j));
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

void multiply_section(Shape shape, Matrix a, Matrix b, const Output& output) {
  const auto is_few = [&](Index count) { return count <= std::min<Index>(24, shape.depth / 8); };
  const auto can_copy = [&](Index count) {
    return is_few(count) && count * shape.depth <= kWorkspaceFloats;
  };
  const bool has_rows = a.column_stride == 1, has_columns = b.row_stride == 1;
  if (has_rows && has_columns && is_few(std::min(shape.rows, shape.columns))) {
    multiply_by_columns(shape, a, b, output);
  } else if (has_columns && can_copy(shape.rows)) {
    multiply_by_columns(shape, with_contiguous_rows(a, shape.rows, shape.depth), b, output);
  } else if (has_rows && shape.columns < kLanes / 2 && can_copy(shape.columns)) {
    b = with_contiguous_rows(b.transposed(), shape.columns, shape.depth).transposed();
    multiply_by_columns(shape, a, b, output);
  } else if (shape.rows <= kTileRows && b.column_stride == 1) {
    multiply_in_sections(multiply_by_rows, 128 * kStreams, shape, a, b, output);
  } else {
    multiply_packed(shape, a, b, output);
  }
}

void multiply(Shape shape, Matrix a, Matrix b, const Output& output) {
  if (shape.rows == 0 || shape.columns == 0) return;
  multiply_in_sections(multiply_section, 256 * kBlockDepth, shape, a, b, output);
}

// Into how many parts to cut each side, so that the slowest thread ends soonest. Threads share
// nothing, so each pays for reading its own part of both factors.
Shape partition(Shape shape, Index threads) {
  constexpr Index kMostPartialSums = 1 << 20;
  Shape best{1, 1, 1};
  Index least = std::numeric_limits<Index>::max();
  for (Index layers = 1; layers <= threads; layers *= 2) {
    if (layers > 1 && (layers * kBlockDepth > shape.depth ||
                       layers * shape.rows * shape.columns > kMostPartialSums))
      break;
    for (Index across = 1; across * layers <= threads; ++across) {
      const Index down = threads / layers / across;
      const Index rows = ceil_div(shape.rows, down), depth = ceil_div(shape.depth, layers);
      const Index columns = round_up(ceil_div(shape.columns, across), kLanes);
      const Index cost = (rows * columns + 16 * rows + 32 * columns) * depth +
                         32 * (layers - 1) * shape.rows * shape.columns;
      if (cost < least) least = cost, best = {down, across, layers};
    }
  }
  return best;
}

}  // namespace

void gemm(Shape shape, Matrix a, Matrix b, Output output) {
  if (shape.columns == 1 && shape.rows > 1 && output.row_stride == 1) {  // one column is one row
    return gemm({1, shape.rows, shape.depth}, b.transposed(), a.transposed(), output);
  }
  const Index threads = threads_for(product_work(shape), kProductGrain);
  if (threads == 1) return multiply(shape, a, b, output);

  const Shape parts = partition(shape, threads);
  const Index area = shape.rows * shape.columns;
  const std::unique_ptr<float[]> partial_sums(new float[(parts.depth - 1) * area]);
  parallel(parts.rows * parts.columns * parts.depth, [&](Index task) {
    const Index layer = task / parts.columns / parts.rows;
    const Range rows = share(shape.rows, parts.rows, task / parts.columns % parts.rows, kTileRows);
    const Range columns = share(shape.columns, parts.columns, task % parts.columns, kLanes);
    const Range depth = share(shape.depth, parts.depth, layer, kLanes);
    const Output to =
        layer ? Output{&partial_sums[(layer - 1) * area], shape.columns, output.alpha} : output;
    multiply({rows.size(), columns.size(), depth.size()}, a.at(rows.begin, depth.begin),
             b.at(depth.begin, columns.begin), to.at(rows.begin, columns.begin));
  });
  for (Index i = 0; i < (parts.depth - 1) * shape.rows; ++i) {
    add_to(output.at(i % shape.rows, 0).data, &partial_sums[i * shape.columns], shape.columns);
  }
}

}  // namespace torchkeel::fast
