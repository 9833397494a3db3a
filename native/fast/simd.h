// The few vector operations that the kernels are written in, for AVX-512 and for AVX2.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <bit>
#include <cstdint>

namespace torchkeel::fast {

using Index = std::int64_t;
using Mask = std::uint16_t;  // a bit for each lane. A lane that is left out is never accessed.

#ifdef __AVX512F__

using Vec = float __attribute__((vector_size(64)));
using Ints = std::int32_t __attribute__((vector_size(64)));
using Doubles = double __attribute__((vector_size(64)));
inline constexpr int kLanes = 16;
inline constexpr int kRegisters = 32;
inline constexpr Ints kLaneNumbers{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

inline Vec broadcast(float value) { return _mm512_set1_ps(value); }
inline Vec load(const float* from) { return _mm512_loadu_ps(from); }
inline Vec load(const float* from, Mask mask) { return _mm512_maskz_loadu_ps(mask, from); }
inline void store(float* to, Vec value) { _mm512_storeu_ps(to, value); }
inline void store(float* to, Vec value, Mask mask) { _mm512_mask_storeu_ps(to, mask, value); }
inline Vec multiply_add(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline Vec maximum(Vec a, Vec b) { return _mm512_maskz_max_ps(0xFFFF, a, b); }  // b, with a NaN
inline Vec bitwise_or(Vec a, Vec b) { return _mm512_or_ps(a, b); }
inline Vec keep(Vec value, Mask mask) { return _mm512_maskz_mov_ps(mask, value); }
inline Vec even_lanes(Vec a, Vec b) {
  return _mm512_permutex2var_ps(a, __m512i(kLaneNumbers * 2), b);
}
inline Vec unpack_low(Vec a, Vec b) { return _mm512_maskz_unpacklo_ps(0xFFFF, a, b); }
inline Vec unpack_high(Vec a, Vec b) { return _mm512_maskz_unpackhi_ps(0xFFFF, a, b); }
inline Vec zip_low(Vec a, Vec b) {
  return _mm512_permutex2var_ps(a, __m512i(kLaneNumbers / 2 + kLaneNumbers % 2 * 16), b);
}
inline Vec zip_high(Vec a, Vec b) {
  return _mm512_permutex2var_ps(a, __m512i(kLaneNumbers / 2 + kLaneNumbers % 2 * 16 + 8), b);
}
inline __m256 low_half(Vec value) { return _mm512_extractf32x8_ps(value, 0); }
inline __m256 high_half(Vec value) { return _mm512_extractf32x8_ps(value, 1); }
inline __m256 fold_to_eight(Vec value) { return low_half(value) + high_half(value); }
inline Doubles widen_low(Vec value) { return _mm512_maskz_cvtps_pd(0xFF, low_half(value)); }
inline Doubles widen_high(Vec value) { return _mm512_maskz_cvtps_pd(0xFF, high_half(value)); }
inline void store_widened(Index* to, Ints value, Mask mask) {
  const auto low = __m256i(low_half(Vec(value))), high = __m256i(high_half(Vec(value)));
  _mm512_mask_storeu_epi64(to, mask & 0xFF, _mm512_maskz_cvtepi32_epi64(0xFF, low));
  _mm512_mask_storeu_epi64(to + 8, mask >> 8, _mm512_maskz_cvtepi32_epi64(0xFF, high));
}

#else

using Vec = float __attribute__((vector_size(32)));
using Ints = std::int32_t __attribute__((vector_size(32)));
using Doubles = double __attribute__((vector_size(32)));
inline constexpr int kLanes = 8;
inline constexpr int kRegisters = 16;
inline constexpr Ints kLaneNumbers{0, 1, 2, 3, 4, 5, 6, 7};

inline __m256i sign_bits(Mask mask) { return __m256i((Ints{} + mask) << (31 - kLaneNumbers)); }
inline Vec broadcast(float value) { return _mm256_set1_ps(value); }
inline Vec load(const float* from) { return _mm256_loadu_ps(from); }
inline Vec load(const float* from, Mask mask) {
  if (__builtin_constant_p(mask) && mask == 0xFF) return load(from);
  return _mm256_maskload_ps(from, sign_bits(mask));
}
inline void store(float* to, Vec value) { _mm256_storeu_ps(to, value); }
// In pieces, since a masked store is slow on AMD. The mask must be of the first lanes.
inline void store(float* to, Vec value, Mask mask) {
  if (mask == 0xFF) return store(to, value);
  const int count = std::countr_one(mask);
  __m128 part = _mm256_castps256_ps128(value);
  if (count & 4) _mm_storeu_ps(to, part), to += 4, part = _mm256_extractf128_ps(value, 1);
  if (count & 2)
    _mm_storel_pi(reinterpret_cast<__m64*>(to), part), to += 2, part = _mm_movehl_ps(part, part);
  if (count & 1) _mm_store_ss(to, part);
}
inline Vec multiply_add(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
inline Vec maximum(Vec a, Vec b) { return _mm256_max_ps(a, b); }  // b, with a NaN
inline Vec bitwise_or(Vec a, Vec b) { return _mm256_or_ps(a, b); }
inline Vec keep(Vec value, Mask mask) {
  if (__builtin_constant_p(mask) && mask == 0xFF) return value;
  return _mm256_blendv_ps(Vec{}, value, Vec(sign_bits(mask)));
}
inline Vec even_lanes(Vec a, Vec b) {
  return Vec(_mm256_permute4x64_pd(Doubles(_mm256_shuffle_ps(a, b, 0x88)), 0xD8));
}
inline Vec unpack_low(Vec a, Vec b) { return _mm256_unpacklo_ps(a, b); }
inline Vec unpack_high(Vec a, Vec b) { return _mm256_unpackhi_ps(a, b); }
inline __m256 fold_to_eight(Vec value) { return value; }
inline Doubles widen_low(Vec value) { return _mm256_cvtps_pd(_mm256_extractf128_ps(value, 0)); }
inline Doubles widen_high(Vec value) { return _mm256_cvtps_pd(_mm256_extractf128_ps(value, 1)); }
inline void store_widened(Index* to, Ints value, Mask mask) {
  for (int i = 0; i < kLanes; ++i) {
    if (mask >> i & 1) to[i] = value[i];
  }
}

#endif

inline constexpr Index kLineBytes = 64;  // of the caches
inline constexpr Index kLineFloats = kLineBytes / sizeof(float);

inline Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
inline Index round_up(Index a, Index multiple) { return ceil_div(a, multiple) * multiple; }

// The size of the fewest nearly equal blocks, of about `most` at most, that cover `total`.
inline Index even_block(Index total, Index most, Index multiple = 1) {
  return round_up(ceil_div(total, ceil_div(total, most)), multiple);
}

// Room for so many floats in an odd number of lines. Rows of it spread evenly over a cache's sets.
inline Index odd_lines(Index floats) { return (ceil_div(floats, kLineFloats) | 1) * kLineFloats; }

inline Mask first_lanes(Index count) { return (1u << std::clamp<Index>(count, 0, kLanes)) - 1; }

inline __m128 fold_to_four(Vec value) {
  const __m256 eight = fold_to_eight(value);
  return _mm256_extractf128_ps(eight, 0) + _mm256_extractf128_ps(eight, 1);
}

inline float sum_lanes(Vec value) {
  const __m128 four = fold_to_four(value);
  return (four[0] + four[2]) + (four[1] + four[3]);
}

// The sums of four vectors, side by side.
inline __m128 sum_lanes(Vec a, Vec b, Vec c, Vec d) {
  const auto fold = [](Vec x, Vec y) { return unpack_low(x, y) + unpack_high(x, y); };
  return fold_to_four(fold(fold(a, c), fold(b, d)));
}

[[gnu::always_inline]] inline void transpose(Vec (&rows)[kLanes]) {
#ifdef __AVX512F__
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    Vec zipped[kLanes];
    for (int i = 0; i < kLanes / 2; ++i) {
      zipped[2 * i] = zip_low(rows[i], rows[i + kLanes / 2]);
      zipped[2 * i + 1] = zip_high(rows[i], rows[i + kLanes / 2]);
    }
    for (int i = 0; i < kLanes; ++i) rows[i] = zipped[i];
  }
#else  // where a shuffle across the halves is dear, so only the last round has any
  Vec pairs[kLanes], quads[kLanes];
  for (int i = 0; i < kLanes; i += 2) {
    pairs[i] = unpack_low(rows[i], rows[i + 1]);
    pairs[i + 1] = unpack_high(rows[i], rows[i + 1]);
  }
  for (int i = 0; i < kLanes; i += 2) {
    const int from = i / 4 * 4 + i / 2 % 2;
    quads[i] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0x44);
    quads[i + 1] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0xEE);
  }
  for (int i = 0; i < kLanes / 2; ++i) {
    rows[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
    rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
  }
#endif
}

// Calls `visit(offset, mask)` for each vector of a row of `count` elements.
[[gnu::always_inline]] inline void for_each_vector(Index count, auto visit) {
  Index offset = 0;
  for (; offset + kLanes <= count; offset += kLanes) visit(offset, first_lanes(kLanes));
  if (offset < count) visit(offset, first_lanes(count - offset));
}

inline void add_to(float* totals, const float* sums, Index count) {
  for (Index i = 0; i < count; ++i) totals[i] += sums[i];
}

// Notices an infinity or a NaN among the values that it is shown.
class FiniteCheck {
 public:
  void add(Vec value) { zeros_ = bitwise_or(zeros_, value - value); }
  bool passed() const { return sum_lanes(zeros_) == 0; }

 private:
  Vec zeros_{};
};

// Adds up floats in double precision.
class DoubleSum {
 public:
  void add(Vec value) { lanes_ += widen_low(value) + widen_high(value); }

  double total() const {
    double sum = 0;
    for (int i = 0; i < kLanes / 2; ++i) sum += lanes_[i];
    return sum;
  }

 private:
  Doubles lanes_{};
};

}  // namespace torchkeel::fast
