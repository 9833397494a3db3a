#pragma once

#include <numbers>

#include "fast/simd.h"

namespace torchkeel::fast {

// e to the power of x <= 0, within about two roundings. It is zero below -87.7, and keeps a NaN.
inline Vec exponential(Vec x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // adding it leaves a biased exponent in the low bits
  constexpr float kLn2 = std::numbers::ln2_v<float>, kLn2Rest = std::numbers::ln2 - kLn2;
  x = maximum(broadcast(-88), x);
  const Vec biased = multiply_add(x, broadcast(std::numbers::log2e_v<float>), broadcast(kRounder));
  const Vec twos = biased - kRounder;
  const Vec rest =
      multiply_add(twos, broadcast(-kLn2Rest), multiply_add(twos, broadcast(-kLn2), x));
  Vec series = broadcast(1.0f / 720);  // Taylor's
#pragma GCC unroll 6
  for (const float coefficient : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = multiply_add(series, rest, broadcast(coefficient));
  }
  return series * Vec(Ints(biased) << 23);
}

}  // namespace torchkeel::fast
