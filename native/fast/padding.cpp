// Constant padding of contiguous images, and its gradient, in one pass. PyTorch fills the whole
// result, and then copies the input into it.
#include "fast/replacement.h"
#include "fast/simd.h"

namespace torchkeel::fast {
namespace {

extern Replacement constant_padding;

// Either amount may be negative, which cuts the input.
struct Side {
  Index input, before, after;

  Index output() const { return before + input + after; }
  Range copied() const {
    return {std::max<Index>(before, 0), output() - std::max<Index>(after, 0)};
  }
};

void pad_plane(const float* from, float* to, Side down, Side across, float value) {
  const Range rows = down.copied(), columns = across.copied();
  float* unfilled = to;
  for (Index y = rows.begin; y < rows.end; ++y) {
    float* row = to + y * across.output() + columns.begin;
    const float* source = from + (y - down.before) * across.input + columns.begin - across.before;
    // Whole vectors, whose excess the row then overwrites.
    for (; unfilled < row; unfilled += kLanes) store(unfilled, broadcast(value));
    for_each_vector(columns.size(),
                    [=](Index x, Mask mask) { store(row + x, load(source + x, mask), mask); });
    unfilled = row + columns.size();
  }
  std::fill(unfilled, to + down.output() * across.output(), value);
}

// The amounts begin with the last dimension.
Tensor pad(const Tensor& input, Sizes amounts, const Scalar& scalar) {
  const auto original = [&] { return constant_padding.original(pad)(input, amounts, scalar); };
  const auto is_small = [](Index amount) { return -INT32_MAX < amount && amount < INT32_MAX; };
  const std::optional<float> value = scalar.as_float();
  if (!value || amounts.count != 4 || !std::all_of(amounts.data, amounts.data + 4, is_small) ||
      !input.is_plain() || input.sizes().count != 4) {
    return original();
  }
  const Sizes sizes = input.sizes();
  const Side across{sizes[3], amounts[0], amounts[1]}, down{sizes[2], amounts[2], amounts[3]};
  // With a size of 1, PyTorch may give that dimension another stride. A plain copy it does as well.
  if (sizes[1] == 1 || down.copied().size() < 2 || across.copied().size() < kLanes ||
      std::count(amounts.data, amounts.data + 4, 0) == 4 ||
      !constant_padding.accepts(input.numel())) {
    return original();
  }
  Tensor output = Tensor::empty({sizes[0], sizes[1], down.output(), across.output()});
  const Index size = down.output() * across.output();
  parallel_ranges(sizes[0] * sizes[1], size,
                  [&, from = input.data(), to = output.mutable_data()](Range own) {
                    for (Index plane = own.begin; plane < own.end; ++plane) {
                      pad_plane(from + plane * down.input * across.input, to + plane * size, down,
                                across, *value);
                    }
                  });
  return output;
}

Replacement constant_padding("constant_padding", pad, [] {
  return linked_function(
      "_ZN2at6native15constant_pad_ndERKNS_6TensorEN3c108ArrayRefIlEERKNS4_6ScalarE");
});

}  // namespace
}  // namespace torchkeel::fast
