// tanh, and the GELU that is made of it. MKL's tanh is slow on AMD, and so is PyTorch's GELU.
#include <numbers>
#include <string_view>

#include "fast/exponential.h"
#include "fast/replacement.h"

namespace torchkeel::fast {
namespace {

extern Replacement hyperbolic_tangent, gelu;

Vec sign_of(Vec x) { return Vec(Ints(x) & INT32_MIN); }
Vec magnitude_of(Vec x) { return Vec(Ints(x) & INT32_MAX); }

Vec tanh(Vec x) {
  // Near zero the formula with an exponential would cancel, and Taylor's series converges fast.
  constexpr float kSeries[] = {
      -929569.0 / 638512875, 21844.0 / 6081075, -1382.0 / 155925, 62.0 / 2835,
      -17.0 / 315,           2.0 / 15,          -1.0 / 3};
  const Vec size = magnitude_of(x), square = x * x;
  Vec series = broadcast(6404582.0 / 10854718875);
#pragma GCC unroll 8
  for (const float coefficient : kSeries)
    series = multiply_add(series, square, broadcast(coefficient));
  const Vec power = exponential(size * -2);
  const Vec result =
      size < 0.6f ? multiply_add(series * square, size, size) : 1 - (power + power) / (1 + power);
  return bitwise_or(result, sign_of(x));
}

// x (1 + tanh(u)) / 2, which is x times the sigmoid of 2u.
Vec approximate_gelu(Vec x) {
  constexpr float kLinear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi,
                  kCubic = 0.044715 * kLinear;
  const Vec twice_u = multiply_add(x * x, broadcast(kCubic), broadcast(kLinear)) * x;
  const Vec power = exponential(-magnitude_of(twice_u));
  return x * (x < 0 ? power : broadcast(1)) / (1 + power);
}

template <Vec (*function)(Vec)>
[[gnu::flatten]] void apply(const float* from, float* to, Range range) {
  for_each_vector(range.size(), [&](Index i, Mask mask) {
    store(to + range.begin + i, function(load(from + range.begin + i, mask)), mask);
  });
}

// PyTorch calls this on each of its threads.
void vector_tanh(int count, const float* from, float* to, long long mode) {
  if (!hyperbolic_tangent.accepts(count))
    return hyperbolic_tangent.original(vector_tanh)(count, from, to, mode);
  apply<tanh>(from, to, {0, count});
}

// `self` is PyTorch's object for the call, which has checked that the two don't partly overlap.
void gelu_of(void* self, const Tensor& input, std::string_view approximation,
             const Tensor& result) {
  if (approximation != "tanh" || !input.is_plain() || !result.is_plain() ||
      !gelu.accepts(input.numel())) {
    return gelu.original(gelu_of)(self, input, approximation, result);
  }
  float* to = result.mutable_data();
  parallel_ranges(input.numel(), 4,
                  [to, from = input.data()](Range own) { apply<approximate_gelu>(from, to, own); });
}

Replacement hyperbolic_tangent("tanh", vector_tanh, [] { return linked_function("vmsTanh"); });
Replacement gelu("gelu", gelu_of, [] {
  return linked_function(
      "_ZN2at6native23structured_gelu_out_cpu4implERKNS_6TensorESt17basic_string_viewIcSt11char_"
      "traitsIcEES4_");
});

}  // namespace
}  // namespace torchkeel::fast
