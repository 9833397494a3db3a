// Convolutions of contiguous float32 images. For these, PyTorch has oneDNN copy the input into a
// blocked layout and the result back, which often takes longer than the arithmetic.
#pragma once

#include "fast/window.h"

namespace torchkeel::fast {

struct Convolution {
  Index images, inputs, outputs;  // the last two count channels
  Window window;

  Convolution reversed() const { return {images, outputs, inputs, window.reversed()}; }
};

// oneDNN takes shorter sums for gradients than for results. To be as accurate, so do we.
inline constexpr Index kGradientDepth = 128;

// One way to compute convolutions. `bias` may be null.
//
// These multiply by the zeros of the padding, which oneDNN skips, and Winograd's method subtracts
// inputs. So an infinity or a NaN could spread otherwise than in PyTorch. Where one may have, they
// return false, and the call is left to oneDNN after all.
struct Method {
  bool (*forward)(const Convolution&, const float* input, const float* weight, const float* bias,
                  float* output);
  bool (*input_gradient)(const Convolution&, const float* gradient, const float* weight,
                         float* result);
  bool (*weight_gradient)(const Convolution&, const float* gradient, const float* input,
                          float* result);
};

// One group, as a matrix product. Its input gradient needs strides of 1.
extern const Method kDense;
bool suits_dense(const Convolution&);

// One group of 3x3 taps, with 16 multiplications for each 2x2 outputs instead of 36.
extern const Method kWinograd;
bool suits_winograd(const Convolution&, const float* weight);

// One group for each channel.
extern const Method kDepthwise;
bool suits_depthwise(const Convolution&);

// Adds `layers` partial results of `size` elements to `result`.
inline void add_layers(float* result, const float* partial_sums, Index size, Index layers) {
  parallel_ranges(size, layers, [&](Range own) {
    for (Index layer = 0; layer < layers; ++layer) {
      add_to(result + own.begin, partial_sums + layer * size + own.begin, own.size());
    }
  });
}

// Whether `count` values, which lie `stride` apart, are finite.
inline bool are_finite(const float* values, Index count, Index stride = 1) {
  int has_other = 0;
  for (Index i = 0; i < count; ++i) has_other |= values[i * stride] - values[i * stride] != 0;
  return !has_other;
}

}  // namespace torchkeel::fast
