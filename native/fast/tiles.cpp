#include "fast/tiles.h"

#include <array>
#include <utility>

#include "fast/prefetch.h"
#include "fast/workspace.h"

namespace torchkeel::fast {
namespace {

// What stays the same from one tile to the next. The rest is passed in registers, since a small
// tile takes little longer than copying a structure.
struct Job {
  Index depth;
  Index row_stride, column_stride;  // of `a`
  Panels b;
  Prefetch next_rows;  // of `a`
};

// Some rows of the result, and where those of `a` begin.
struct Strip {
  const float* a;
  Index first_row;
};

template <int Rows, int Vectors>
[[gnu::always_inline]] inline void store_tile(const Vec (&sums)[Rows][Vectors], const Output& c,
                                              float* data, Index first_row, Index column,
                                              Mask last) {
  const auto read = [last](const float* from, int j) {
    return j < Vectors - 1 ? load(from + j * kLanes) : load(from + j * kLanes, last);
  };
  const auto store_added_to = [&, stride = c.row_stride, alpha = broadcast(c.alpha)](
                                  auto before) __attribute__((always_inline)) {
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) {
        float* row = data + i * stride;
        const Vec after = multiply_add(sums[i][j], alpha, before(row, i, j));
        j < Vectors - 1 ? store(row + j * kLanes, after) : store(row + j * kLanes, after, last);
      }
    }
  };
  if (const float beta = c.beta; beta != 0) {
    store_added_to([&](const float* row, int, int j) { return read(row, j) * beta; });
  } else if (const float* bias = c.column_bias) {
    store_added_to([&](const float*, int, int j) { return read(bias + column, j); });
  } else if (const float* bias = c.row_bias) {
    store_added_to([&](const float*, int i, int) { return broadcast(bias[first_row + i]); });
  } else {
    store_added_to([](const float*, int, int) { return Vec{}; });
  }
}

// Tiles side by side, which are stored from `to` on. Either all are whole, or there is one.
template <int Rows, int Vectors, bool IsWhole>
void outer_tiles(Job& job, Strip strip, Range columns, const Output& c, float* to) {
  const Mask last = first_lanes(IsWhole ? kLanes : columns.size() - (Vectors - 1) * kLanes);
  const Index row_stride = job.row_stride, column_stride = job.column_stride,
              b_stride = job.b.row_stride;
  const float* panel = job.b.data + columns.begin / kPanelWidth * job.b.panel_stride;
  for (Index done = columns.begin; done < columns.end;
       done += kPanelWidth, to += kPanelWidth, panel += job.b.panel_stride) {
    job.next_rows.advance();
    Vec sums[Rows][Vectors];
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) {
        sums[i][j] = Vec{};
        if (j * kLanes % kLineFloats == 0) {
          __builtin_prefetch(to + i * c.row_stride + j * kLanes, 1);
        }
      }
    }
    const float *column = strip.a, *from = panel;
#pragma GCC unroll 4
    for (Index k = job.depth; k > 0; --k, column += column_stride, from += b_stride) {
      Vec row[Vectors];
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) row[j] = load(from + j * kLanes);
#pragma GCC unroll 8
      for (int i = 0; i < Rows; ++i) {
        const Vec factor = broadcast(column[i * row_stride]);
#pragma GCC unroll 4
        for (int j = 0; j < Vectors; ++j) sums[i][j] = multiply_add(factor, row[j], sums[i][j]);
      }
    }
    store_tile(sums, c, to, strip.first_row, done, last);
  }
}

constexpr auto kWholeTiles = []<int... I>(std::integer_sequence<int, I...>) {
  return std::array{outer_tiles<I + 1, kTileVectors, true>...};
}(std::make_integer_sequence<int, kTileRows>());

constexpr auto kEdgeTiles = []<int... I>(std::integer_sequence<int, I...>) {
  return std::array{outer_tiles<I / kTileVectors + 1, I % kTileVectors + 1, false>...};
}(std::make_integer_sequence<int, kTileRows * kTileVectors>());

// For whole tiles, or a narrower one.
auto tiles_for(Index rows, Range columns) {
  if (columns.size() >= kPanelWidth) return kWholeTiles[rows - 1];
  return kEdgeTiles[(rows - 1) * kTileVectors + ceil_div(columns.size(), kLanes) - 1];
}

// A few rows of `a` stay in the first-level cache, and the panels stream past from the second.
class Strips {
 public:
  Strips(Shape shape, const Output& output, Index position)
      : columns_(shape.columns), c_(output), position_(position) {}

  void multiply(Job& job, Strip strip, Index rows) const {
    float* image = c_.data + strip.first_row * c_.row_stride;
    for (Index done = 0, position = position_; done < columns_;) {
      const Index within = std::min(columns_ - done, c_.image_columns - position);
      const Index panels = std::max<Index>(within / kPanelWidth, 1);
      const Range some{done, std::min(done + panels * kPanelWidth, columns_)};
      if (some.size() <= within) {
        tiles_for(rows, some)(job, strip, some, c_, image + position);
      } else {
        multiply_across_images(job, strip, rows, some, image, position);
      }
      done = some.end;
      for (position += some.size(); position >= c_.image_columns; position -= c_.image_columns) {
        image += c_.image_stride;
      }
    }
  }

 private:
  // A tile that begins at `position` of an image, and runs on into the next.
  void multiply_across_images(Job& job, Strip strip, Index rows, Range columns, float* image,
                              Index position) const {
    alignas(64) float tile[kTileRows * kPanelWidth];
    const Output apart{tile, kPanelWidth, c_.alpha, 0, nullptr, c_.row_bias};
    tiles_for(rows, columns)(job, strip, columns, apart, tile);
    for (Index done = 0; done < columns.size(); position = 0, image += c_.image_stride) {
      const Index count = std::min(columns.size() - done, c_.image_columns - position);
      for_each_vector(count, [&, beta = c_.beta, stride = c_.row_stride](Index j, Mask mask) {
        float* to = image + position + j;
        for (Index i = 0; i < rows; ++i, to += stride) {
          const Vec before = beta == 0 ? Vec{} : load(to, mask) * beta;
          store(to, before + load(tile + i * kPanelWidth + done + j, mask), mask);
        }
      });
      done += count;
    }
  }

  Index columns_;
  const Output& c_;
  Index position_;
};

// With contiguous columns, a tile's rows would use a few bytes each of many cache lines. So several
// tiles' worth is copied together first.
void multiply_column_major(Shape shape, const Matrix& a, const Strips& strips, Job& job) {
  constexpr Index kTiles = 8, kRows = kTiles * kTileRows, kStride = (kBlockDepth + 2) * 8;
  alignas(64) float packed[kTiles * kStride];
  job.column_stride = 8;
  for (Index first = 0; first < shape.rows; first += kRows) {
    const Index rows = std::min(kRows, shape.rows - first);
    for (Index k = 0; k < shape.depth; ++k) {
      const float* column = a.at(first, k).data;
      float* to = packed + k * 8;
      Index i = 0;
      for (; i + 8 <= shape.rows - first && i < rows; i += kTileRows, to += kStride) {
        _mm256_store_ps(to, _mm256_loadu_ps(column + i));
      }
      for (; i < rows; i += kTileRows, to += kStride) {
        const Mask mask = first_lanes(std::min<Index>(kTileRows, rows - i));
        store(to, load(column + i, mask), first_lanes(8));
      }
    }
    const Index later_rows = std::min(kRows, shape.rows - first - rows);
    job.next_rows = {a.at(first + rows, 0).data, shape.depth, later_rows, a.column_stride,
                     kTiles * ceil_div(shape.columns, kPanelWidth)};
    for (Index i = 0; i < rows; i += kTileRows) {
      strips.multiply(job, {packed + i / kTileRows * kStride, first + i},
                      std::min<Index>(kTileRows, rows - i));
    }
  }
}

}  // namespace

void multiply_panels(Shape shape, const Matrix& a, const Panels& b, const Output& output,
                     Index position) {
  if (shape.rows == 0 || shape.columns == 0) return;
  const Strips strips(shape, output, position);
  Job job{shape.depth, a.row_stride, a.column_stride, b, {}};
  const Index panels = ceil_div(shape.columns, kPanelWidth);
  // Columns that lie close together are not worth copying.
  if (a.row_stride == 1 && a.column_stride > kLineFloats &&
      a.column_stride * shape.depth > cached_floats() / 4) {
    return multiply_column_major(shape, a, strips, job);
  }
  // The processor prefetches rows that follow each other by itself.
  const bool are_apart = a.column_stride == 1 && a.row_stride > shape.depth + 2 * kLineFloats;
  for (Index i = 0; i < shape.rows; i += kTileRows) {
    const Index rows = std::min<Index>(kTileRows, shape.rows - i);
    if (are_apart) {
      job.next_rows = {a.at(i + rows, 0).data, std::min(rows, shape.rows - i - rows), shape.depth,
                       a.row_stride, panels};
    }
    strips.multiply(job, {a.at(i, 0).data, i}, rows);
  }
}

}  // namespace torchkeel::fast
