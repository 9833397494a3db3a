// Reads the inputs of a sliding window straight from contiguous (NCHW) images, so that convolution
// and pooling need no change of layout. A vector holds consecutive output positions, across the
// ends of rows. The masked loads that fill it are planned once, and then replayed for every
// channel.
#pragma once

#include <array>
#include <type_traits>
#include <vector>

#include "fast/simd.h"
#include "fast/torch.h"

namespace torchkeel::fast {

// Output `o` reads, for tap `t`, the input at (o * stride - padding + t * dilation) / spread, if
// that is a whole number within the image. Stride and spread are 1 or 2, and not both 2.
struct Axis {
  Index input, output, taps, stride, padding, dilation;
  Index spread = 1;

  // The axis on which the gradient of the output gives that of the input.
  Axis reversed() const { return {output, input, taps, 1, -padding, -dilation, stride}; }
};

struct Window {
  Axis down, across;

  Index input_size() const { return down.input * across.input; }
  Index output_size() const { return down.output * across.output; }
  Index taps() const { return down.taps * across.taps; }
  Window reversed() const { return {down.reversed(), across.reversed()}; }
  bool is_supported() const;

  // The window that reads each position of an image as it is.
  static Window identity(Index size) { return {{1, 1, 1, 1, 0, 1}, {size, size, 1, 1, 0, 1}}; }
};

inline constexpr Index kMostTaps = 128;
inline constexpr Index kMostElements = INT32_MAX / 2;  // of a tensor, since offsets have 32 bits

// Some lanes of one tap of one vector.
struct Load {
  std::int32_t offset;  // of what lane 0 would read
  Mask lanes;
  Mask first_source, second_source;  // which elements to read, of two vectors from the offset
  bool is_last;                      // of its tap
};

class LoadPlan {
 public:
  // `positions` counts on through the images, whose inputs are `image_stride` apart.
  void build(const Window& window, Range positions, Index image_stride);

  // One or more for each tap of the first vector, then of the second, and so on.
  const Load* loads() const { return loads_.data(); }

 private:
  std::vector<Load> loads_;
};

// Calls `visit` with the step from one lane's input to the next, as a compile-time constant.
void with_step(const Window& window, auto visit) {
  if (window.across.stride == 2) return visit(std::integral_constant<int, 2>());
  visit(std::integral_constant<int, 1>());
}

// Calls `visit(first, count)` for groups of planes, with the count as a compile-time constant.
// Reading several at once shares the cost of following the plan.
void in_groups(Range planes, auto visit) {
  Index first = planes.begin;
  for (; first + 4 <= planes.end; first += 4) visit(first, std::integral_constant<int, 4>());
  for (; first < planes.end; ++first) visit(first, std::integral_constant<int, 1>());
}

// Zero in the other lanes.
template <int step>
inline Vec read(const Load& part, const float* plane) {
  const Vec first = load(plane + part.offset, part.first_source);
  if constexpr (step == 2) {
    return even_lanes(first, load(plane + part.offset + kLanes, part.second_source));
  }
  return first;
}

// One tap of one vector in each of several planes, with zeros for padding. Moves `next` past it.
template <int step, int Planes>
[[gnu::always_inline]] inline std::array<Vec, Planes> read_tap(const Load*& next,
                                                               const float* plane,
                                                               Index plane_stride) {
  std::array<Vec, Planes> values;
#pragma GCC unroll 4
  for (int i = 0; i < Planes; ++i) values[i] = read<step>(*next, plane + i * plane_stride);
  while (!next++->is_last) {
#pragma GCC unroll 4
    for (int i = 0; i < Planes; ++i)
      values[i] = bitwise_or(values[i], read<step>(*next, plane + i * plane_stride));
  }
  return values;
}

}  // namespace torchkeel::fast
