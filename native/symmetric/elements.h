// How each dtype is stored, and the type in which it is computed. The conversions have no branches,
// so that compilers vectorise them, and make no denormal float32, so that flushing can't alter
// them.
#pragma once

#include <bit>
#include <cstdint>

namespace torchkeel::symmetric {

template <class T>
struct Plain {
  using Stored = T;
  using Wide = T;
  static Wide load(Stored value) { return value; }
  static Stored store(Wide value) { return value; }
};

struct BFloat16 {
  using Stored = std::uint16_t;
  using Wide = float;

  static float load(Stored value) { return std::bit_cast<float>(std::uint32_t{value} << 16); }

  static Stored store(float value) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t nearest_even = bits + 0x7fff + (bits >> 16 & 1);
    return static_cast<Stored>((value == value ? nearest_even : 0x7fc00000) >> 16);
  }
};

struct Float16 {
  using Stored = std::uint16_t;
  using Wide = float;

  static constexpr int kDroppedBits = 13;
  static constexpr std::int32_t kRebias = (127 - 15) << 23;
  static constexpr std::int32_t kSmallestNormal = 0x0400, kInfinity = 0x7c00, kNan = 0x7e00;

  static float load(Stored value) {
    const std::int32_t magnitude = value & 0x7fff;
    const std::int32_t normal = (magnitude << kDroppedBits) + kRebias;
    const auto denormal = std::bit_cast<std::int32_t>(static_cast<float>(magnitude) * 0x1p-24f);
    std::int32_t bits = magnitude < kSmallestNormal ? denormal : normal;
    bits |= magnitude >= kInfinity ? 0x7f800000 : 0;
    return std::bit_cast<float>(bits | (value & 0x8000) << 16);
  }

  static Stored store(float value) {
    const auto bits = std::bit_cast<std::int32_t>(value);
    const std::int32_t magnitude = bits & 0x7fffffff;
    const std::int32_t normal =
        (magnitude - kRebias + 0xfff + (magnitude >> kDroppedBits & 1)) >> kDroppedBits;
    // The last place of 0.5f is that of a denormal, 2^-24, so the addition does the rounding.
    const std::int32_t denormal =
        std::bit_cast<std::int32_t>(std::bit_cast<float>(magnitude) + 0.5f) & 0x7ff;
    std::int32_t half = normal < kSmallestNormal ? denormal : normal;
    half = half < kInfinity ? half : kInfinity;
    half = magnitude > 0x7f800000 ? kNan : half;
    return static_cast<Stored>(half | (bits >> 16 & 0x8000));
  }
};

}  // namespace torchkeel::symmetric
