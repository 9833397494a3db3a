#include "symmetric/reduce.h"

#include <algorithm>
#include <type_traits>

#include "symmetric/elements.h"

namespace torchkeel::symmetric {
namespace {

// Integers wrap around, as in PyTorch: signed ones by -fwrapv.
constexpr auto sum = [](auto a, auto b) { return static_cast<decltype(a)>(a + b); };
constexpr auto product = [](auto a, auto b) { return static_cast<decltype(a)>(a * b); };
// A NaN on either side wins.
constexpr auto minimum = [](auto a, auto b) { return (b < a) | (b != b) ? b : a; };
constexpr auto maximum = [](auto a, auto b) { return (b > a) | (b != b) ? b : a; };

template <class Element, auto combine, bool average>
[[gnu::always_inline]] inline void reduce(void* out, std::span<const void* const> sources,
                                          std::size_t size) {
  using Stored = Element::Stored;
  using Wide = Element::Wide;
  // Short, so that the sources are read nearly side by side and their cache misses overlap.
  constexpr std::size_t kBlock = 1024 / sizeof(Stored);
  const std::size_t count = size / sizeof(Stored);
  for (std::size_t start = 0; start < count; start += kBlock) {
    const std::size_t length = std::min(kBlock, count - start);
    alignas(64) Wide totals[kBlock];
    const Stored* first = static_cast<const Stored*>(sources.front()) + start;
    for (std::size_t i = 0; i < length; ++i) totals[i] = Element::load(first[i]);
    for (const void* source : sources.subspan(1)) {
      const Stored* next = static_cast<const Stored*>(source) + start;
      for (std::size_t i = 0; i < length; ++i) {
        totals[i] = combine(totals[i], Element::load(next[i]));
      }
    }
    if constexpr (average) {
      for (std::size_t i = 0; i < length; ++i) totals[i] /= static_cast<Wide>(sources.size());
    }
    Stored* results = static_cast<Stored*>(out) + start;
    for (std::size_t i = 0; i < length; ++i) results[i] = Element::store(totals[i]);
  }
}

#if defined(__x86_64__)
template <class Element, auto combine, bool average>
[[gnu::target("avx2")]] void reduce_with_avx2(void* out, std::span<const void* const> sources,
                                              std::size_t size) {
  reduce<Element, combine, average>(out, sources, size);
}
#endif

template <class Element, auto combine, bool average = false>
Reducer for_this_cpu() {
#if defined(__x86_64__)
  if constexpr (std::is_floating_point_v<typename Element::Wide>) {
    if (__builtin_cpu_supports("avx2")) return reduce_with_avx2<Element, combine, average>;
  }
#endif
  return reduce<Element, combine, average>;
}

template <class Element>
Reducer find(std::string_view operation) {
  if (operation == "sum") return for_this_cpu<Element, sum>();
  if (operation == "product") return for_this_cpu<Element, product>();
  if (operation == "min") return for_this_cpu<Element, minimum>();
  if (operation == "max") return for_this_cpu<Element, maximum>();
  if constexpr (std::is_floating_point_v<typename Element::Wide>) {
    if (operation == "avg") return for_this_cpu<Element, sum, true>();
  }
  return nullptr;
}

}  // namespace

Reducer find_reducer(std::string_view dtype, std::string_view operation) {
  if (dtype == "float32") return find<Plain<float>>(operation);
  if (dtype == "float64") return find<Plain<double>>(operation);
  if (dtype == "bfloat16") return find<BFloat16>(operation);
  if (dtype == "float16") return find<Float16>(operation);
  if (dtype == "uint8") return find<Plain<std::uint8_t>>(operation);
  if (dtype == "int8") return find<Plain<std::int8_t>>(operation);
  if (dtype == "int16") return find<Plain<std::int16_t>>(operation);
  if (dtype == "int32") return find<Plain<std::int32_t>>(operation);
  if (dtype == "int64") return find<Plain<std::int64_t>>(operation);
  return nullptr;
}

}  // namespace torchkeel::symmetric
