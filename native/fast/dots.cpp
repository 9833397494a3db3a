#include "fast/dots.h"

#include <array>
#include <type_traits>
#include <utility>

namespace torchkeel::fast {
namespace {

struct Stream {
  const char* next;
  Index step;  // bytes, for each vector of the depth
};

void store_sums(__m128 sums, Index columns, const Output& c) {
  sums *= c.alpha;
  for (int j = 0; j < kDotColumns && j < columns; ++j) {
    const float bias = c.column_bias ? c.column_bias[j] : 0;
    c.data[j] = sums[j] + (c.beta == 0 ? bias : c.data[j] * c.beta);
  }
}

// Columns past the last are computed again, and not stored.
template <int Rows, typename Left, typename Right>
void dot_tile(Index depth, const MatrixOf<Left>& a, const MatrixOf<Right>& b, Index columns,
              const Output& c, Stream& stream) {
  Vec sums[Rows][kDotColumns];
  const Right* b_columns[kDotColumns];
#pragma GCC unroll 4
  for (int j = 0; j < kDotColumns; ++j) {
    b_columns[j] = b.at(0, std::min<Index>(j, columns - 1)).data;
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) sums[i][j] = Vec{};
  }
  const auto step = [&, first = a.data, stride = a.row_stride](auto read)
                        __attribute__((always_inline)) {
                          Vec factors[kDotColumns];
#pragma GCC unroll 4
                          for (int j = 0; j < kDotColumns; ++j) factors[j] = read(b_columns[j]);
#pragma GCC unroll 8
                          for (int i = 0; i < Rows; ++i) {
                            Vec row = read(first + i * stride);
                            asm("" : "+v"(row));  // or the compiler loads it again for each column
#pragma GCC unroll 4
                            for (int j = 0; j < kDotColumns; ++j) {
                              if constexpr (std::is_same_v<Right, BFloat16Pair>) {
                                sums[i][j] = multiply_add_pairs(row, factors[j], sums[i][j]);
                              } else {
                                sums[i][j] = multiply_add(row, factors[j], sums[i][j]);
                              }
                            }
                          }
                        };
  constexpr int kLines = (kDotColumns * kLanes * sizeof(Right) + kLineBytes - 1) / kLineBytes;
  const char* next = stream.next;
  const Index prefetch_step = stream.step / kLines;
  Index k = 0;
  for (; k + kLanes <= depth; k += kLanes) {
#pragma GCC unroll 4
    for (int line = 0; line < kLines; ++line) __builtin_prefetch(next += prefetch_step);
    step([k](const auto* from) { return load(from + k); });
  }
  stream.next = next;
  if (const Mask rest = first_lanes(depth - k)) {
    step([k, rest](const auto* from) { return load(from + k, rest); });
  }
  const Output out = c;  // a copy, which the stores can't alias
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) {
    const auto& row = sums[i];
    store_sums(sum_lanes(row[0], row[1], row[2], row[kDotColumns - 1]), columns, out.at(i, 0));
  }
}

template <typename Left, typename Right>
constexpr auto kDotTiles = []<int... I>(std::integer_sequence<int, I...>) {
  return std::array{dot_tile<I + 1, Left, Right>...};
}(std::make_integer_sequence<int, kDotRows>());

}  // namespace

template <typename Left, typename Right>
void multiply_dots(Shape shape, MatrixOf<Left> a, MatrixOf<Right> b, const Output& output,
                   const void* ahead) {
  const Index passes = ceil_div(shape.rows, kDotRows);
  const Index step = ahead ? ceil_div(kDotColumns * kLanes * sizeof(Right), passes) : 0;
  Stream stream{static_cast<const char*>(ahead ? ahead : a.data), step};
  for (Index pass = 0; pass < passes; ++pass) {
    const Range rows = share(shape.rows, passes, pass);
    const auto tile = kDotTiles<Left, Right>[rows.size() - 1];
    for (Index j = 0; j < shape.columns; j += kDotColumns) {
      tile(shape.depth, a.at(rows.begin, 0), b.at(0, j), shape.columns - j,
           output.at(rows.begin, j), stream);
    }
  }
}

template void multiply_dots(Shape, Matrix, Matrix, const Output&, const void*);
template void multiply_dots(Shape, Matrix, MatrixOf<Float16>, const Output&, const void*);
template void multiply_dots(Shape, Matrix, MatrixOf<BFloat16>, const Output&, const void*);
#ifdef __AVX512F__
template void multiply_dots(Shape, MatrixOf<BFloat16Pair>, MatrixOf<BFloat16Pair>, const Output&,
                            const void*);
#endif

}  // namespace torchkeel::fast
