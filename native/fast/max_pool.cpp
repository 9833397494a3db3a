// Max pooling of contiguous images, for which PyTorch has a scalar loop. The results are identical.
#include <limits>

#include "fast/replacement.h"
#include "fast/window.h"

namespace torchkeel::fast {
namespace {

extern Replacement max_pool;

struct Maximum {
  Vec value = broadcast(-std::numeric_limits<float>::infinity());
  Ints index = Ints{} - 1;

  // PyTorch's rule: the first of equal values, and the last NaN.
  void update(Vec values, Ints indices, Ints is_inside) {
    const Ints wins = is_inside & ((values > value) | (values != values) | (index < 0));
    value = wins ? values : value;
    index = wins ? indices : index;
  }
};

// Shares the planes among threads, and calls
// `visit(step, count, first, positions, loads)` for each group of them and block of positions.
void for_each_plane_group(const Window& window, Index planes, auto visit) {
  constexpr Index kMostLoads = 8192;  // roughly; it keeps the plan in the cache
  const Index block = kMostLoads / window.taps() * kLanes, size = window.output_size();
  parallel_ranges(planes, size * window.taps() / 4, [&](Range own) {
    LoadPlan plan;
    for (Index begin = 0; begin < size; begin += block) {
      const Range positions{begin, std::min(begin + block, size)};
      plan.build(window, positions, 0);
      with_step(window, [&](auto step) {
        in_groups(own, [&](Index first, auto count) {
          visit(step, count, first, positions, plan.loads());
        });
      });
    }
  });
}

void pool_planes(const Window& window, Index planes, const float* input, float* output,
                 Index* indices) {
  const Index taps = window.taps(), input_size = window.input_size(), size = window.output_size();
  const Ints lane_offsets = kLaneNumbers * static_cast<int>(window.across.stride);
  for_each_plane_group(
      window, planes, [=](auto step, auto count, Index first, Range positions, const Load* next) {
        for (Index j = positions.begin; j < positions.end; j += kLanes) {
          Maximum maxima[count];
          for (Index tap = 0; tap < taps; tap += next++->is_last) {
            const Ints is_inside = ((Ints{} + next->lanes) >> kLaneNumbers & 1) != 0;
#pragma GCC unroll 4
            for (int i = 0; i < count.value; ++i) {
              maxima[i].update(read<step>(*next, input + (first + i) * input_size),
                               lane_offsets + next->offset, is_inside);
            }
          }
          const Mask mask = first_lanes(positions.end - j);
#pragma GCC unroll 4
          for (int i = 0; i < count.value; ++i) {
            store(output + (first + i) * size + j, maxima[i].value, mask);
            store_widened(indices + (first + i) * size + j, maxima[i].index, mask);
          }
        }
      });
}

void pool(const Tensor& output, const Tensor& indices, const Tensor& input, int width, int height,
          int stride_x, int stride_y, int padding_x, int padding_y, int dilation_x,
          int dilation_y) {
  // With dilation, a window may hold nothing but padding.
  if (dilation_x == 1 && dilation_y == 1 && input.is_plain() && output.is_plain() &&
      indices.is_plain(Dtype::kInt64)) {
    const Sizes from = input.sizes(), to = output.sizes();
    const std::size_t y = from.count - 2, x = from.count - 1;
    const Window window{{from[y], to[y], height, stride_y, padding_y, 1},
                        {from[x], to[x], width, stride_x, padding_x, 1}};
    const Index planes = input.numel() / window.input_size();
    if (window.is_supported() && window.input_size() <= kMostElements && planes >= 4 &&
        window.output_size() >= 4 && max_pool.accepts(input.numel())) {
      return pool_planes(window, planes, input.data(), output.mutable_data(),
                         indices.mutable_data<Index>());
    }
  }
  max_pool.original(pool)(output, indices, input, width, height, stride_x, stride_y, padding_x,
                          padding_y, dilation_x, dilation_y);
}

Replacement max_pool("max_pool", pool, [] {
  return dispatch_stub("max_pool2d_kernel", "PFvRKNS_6TensorES4_S4_iiiiiiiiE");
});

}  // namespace
}  // namespace torchkeel::fast
