#include "fast/gemm.h"

#include <memory>
#include <type_traits>

#include "fast/multiply.h"
#include "fast/tiles.h"

namespace torchkeel::fast {
namespace {

// Into how many parts to cut each side, so that the slowest thread ends soonest. Threads share
// nothing, so each pays for reading its own part of both factors. Threads that write to the same
// rows also prefetch each other's results.
Shape partition(Shape shape, Index threads, bool can_cut_depth) {
  constexpr Index kMostPartialSums = 1 << 20;
  Shape best{1, 1, 1};
  Index least = std::numeric_limits<Index>::max();
  for (Index layers = 1; layers <= (can_cut_depth ? threads : 1); layers *= 2) {
    if (layers > 1 && (layers * kBlockDepth > shape.depth ||
                       layers * shape.rows * shape.columns > kMostPartialSums))
      break;
    for (Index across = 1; across * layers <= threads; ++across) {
      const Index down = threads / layers / across;
      const Index rows = ceil_div(shape.rows, down), depth = ceil_div(shape.depth, layers);
      const Index columns = round_up(ceil_div(shape.columns, across), kLanes);
      const Index cost = (rows * columns + (across > 1 ? 64 : 16) * rows + 32 * columns) * depth +
                         32 * (layers - 1) * shape.rows * shape.columns;
      if (cost < least) least = cost, best = {down, across, layers};
    }
  }
  return best;
}

}  // namespace

template <typename Element>
void gemm(Shape shape, MatrixOf<Element> a, MatrixOf<Element> b, OutputOf<Element> output) {
  if (shape.columns == 1 && shape.rows > 1 && output.row_stride == 1 && !output.column_bias) {
    return gemm({1, shape.rows, shape.depth}, b.transposed(), a.transposed(), output);  // as a row
  }
  const Index threads = threads_for(product_work(shape), kProductGrain);
  if (threads == 1) return multiply(shape, a, b, output);

  constexpr bool kHasFloatSums = std::is_same_v<Element, float>;
  const Shape parts = partition(shape, threads, kHasFloatSums);
  const Index area = shape.rows * shape.columns;
  const std::unique_ptr<Element[]> partial_sums(new Element[(parts.depth - 1) * area]);
  parallel(parts.volume(), [&](Index task) {
    const Index layer = task / parts.columns / parts.rows;
    const Range rows = share(shape.rows, parts.rows, task / parts.columns % parts.rows, kTileRows);
    const Range columns = share(shape.columns, parts.columns, task % parts.columns, kLanes);
    const Range depth = share(shape.depth, parts.depth, layer, kLanes);
    const OutputOf<Element> to =
        layer ? OutputOf<Element>{&partial_sums[(layer - 1) * area], shape.columns, output.alpha}
              : output;
    multiply({rows.size(), columns.size(), depth.size()}, a.at(rows.begin, depth.begin),
             b.at(depth.begin, columns.begin), to.at(rows.begin, columns.begin));
  });
  if constexpr (kHasFloatSums) {
    for (Index i = 0; i < (parts.depth - 1) * shape.rows; ++i) {
      add_to(output.at(i % shape.rows, 0).data, &partial_sums[i * shape.columns], shape.columns);
    }
  }
}

template void gemm(Shape, Matrix, Matrix, Output);
template void gemm(Shape, MatrixOf<Float16>, MatrixOf<Float16>, OutputOf<Float16>);
template void gemm(Shape, MatrixOf<BFloat16>, MatrixOf<BFloat16>, OutputOf<BFloat16>);

}  // namespace torchkeel::fast
