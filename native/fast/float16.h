// The two 16-bit floats. They are widened as they are loaded, so all sums are kept in float32.
#pragma once

#include <bit>
#include <cstring>

#include "fast/simd.h"
#include "fast/torch.h"

namespace torchkeel::fast {

enum class Float16 : std::uint16_t {};
enum class BFloat16 : std::uint16_t {};

template <typename Element>
concept SixteenBit = sizeof(Element) == 2;

// Calls `visit(Element())` and returns its answer, or false for another dtype.
bool with_16_bit_type(Dtype dtype, auto visit) {
  if (dtype == Dtype::kFloat16) return visit(Float16());
  return dtype == Dtype::kBFloat16 && visit(BFloat16());
}

bool with_float_type(Dtype dtype, auto visit) {
  return dtype == Dtype::kFloat32 ? visit(float()) : with_16_bit_type(dtype, visit);
}

using Shorts = std::uint16_t __attribute__((vector_size(2 * kLanes)));
using Words = std::uint32_t __attribute__((vector_size(4 * kLanes)));

#ifdef __AVX512F__

inline Vec widen(Shorts bits, Float16) { return _mm512_maskz_cvtph_ps(0xFFFF, __m256i(bits)); }
inline Vec widen(Shorts bits, BFloat16) {
  return Vec(Words(_mm512_maskz_cvtepu16_epi32(0xFFFF, __m256i(bits))) << 16);
}
inline Shorts narrow(Vec value, Float16) {
  return Shorts(_mm512_maskz_cvtps_ph(0xFFFF, value, _MM_FROUND_TO_NEAREST_INT));
}

#else

inline Vec widen(Shorts bits, Float16) { return _mm256_cvtph_ps(__m128i(bits)); }
inline Vec widen(Shorts bits, BFloat16) {
  return Vec(Words(_mm256_cvtepu16_epi32(__m128i(bits))) << 16);
}
inline Shorts narrow(Vec value, Float16) {
  return Shorts(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

#endif

// To the nearest, and to the even one of two.
inline Shorts narrow(Vec value, BFloat16) {
  const Words bits = Words(value), rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector(value == value ? rounded : Words{} + 0x7FC0, Shorts);
}

// Their masks must be of the first lanes.
template <SixteenBit Element>
[[gnu::always_inline]] inline Vec load(const Element* from, Mask mask = first_lanes(kLanes)) {
  Shorts bits{};
  if (mask == first_lanes(kLanes)) {
    std::memcpy(&bits, from, sizeof bits);
  } else {
    Shorts part{};
    std::memcpy(&part, from, std::countr_one(mask) * sizeof(Element));
    bits = part;
  }
  return widen(bits, Element());
}

template <SixteenBit Element>
[[gnu::always_inline]] inline void store(Element* to, Vec value, Mask mask = first_lanes(kLanes)) {
  const Shorts bits = narrow(value, Element());
  std::memcpy(to, &bits, std::countr_one(mask) * sizeof(Element));
}

// Two neighbours, which AVX512-BF16 multiplies and adds to a float32 sum in one instruction.
enum class BFloat16Pair : std::uint32_t {};

inline bool can_multiply_pairs() { return kLanes == 16 && __builtin_cpu_supports("avx512bf16"); }

inline Vec load(const BFloat16Pair* from) { return load(reinterpret_cast<const float*>(from)); }
inline Vec load(const BFloat16Pair* from, Mask mask) {
  return load(reinterpret_cast<const float*>(from), mask);
}

// Not the intrinsic, with which the whole module would need that extension.
inline Vec multiply_add_pairs(Vec a, Vec b, Vec sums) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

}  // namespace torchkeel::fast
