#pragma once

#include <array>

#include "fast/simd.h"
#include "fast/torch.h"

namespace torchkeel::fast {

// The shape of a contiguous tensor whose second dimension is its channels.
struct Channels {
  Index images, count, plane_size;

  explicit Channels(const Tensor& tensor)
      : images(tensor.sizes()[0]),
        count(tensor.sizes()[1]),
        plane_size(tensor.numel() / images / count) {}

  Index elements() const { return images * plane_size; }  // of one channel
  Index offset(Index image, Index channel) const { return (image * count + channel) * plane_size; }

  // Calls `visit(channel)` for each, on PyTorch's threads.
  void for_each(auto visit) const {
    parallel_ranges(count, elements(), [&](Range own) {
      for (Index channel = own.begin; channel < own.end; ++channel) visit(channel);
    });
  }

  // Stores `value(offset, mask)` in each vector of one channel of `to`.
  void fill(Index channel, float* to, auto value) const {
    for (Index image = 0; image < images; ++image) {
      const Index first = offset(image, channel);
      for_each_vector(plane_size, [=](Index i, Mask mask) __attribute__((always_inline)) {
        store(to + first + i, value(first + i, mask), mask);
      });
    }
  }

  // The sums of `terms(offset, mask)`, an array, over the vectors of one channel. Only a few terms
  // are added as floats.
  template <std::size_t Count>
  std::array<double, Count> sums(Index channel, auto terms) const {
    constexpr Index kRun = 16 * kLanes;
    DoubleSum totals[Count];
    for (Index image = 0; image < images; ++image) {
      for (Index done = 0; done < plane_size; done += kRun) {
        const Index first = offset(image, channel) + done;
        Vec partial[Count] = {};
        for_each_vector(std::min(kRun, plane_size - done),
                        [&](Index i, Mask mask) __attribute__((always_inline)) {
                          const std::array<Vec, Count> values = terms(first + i, mask);
                          for (std::size_t n = 0; n < Count; ++n)
                            partial[n] += keep(values[n], mask);
                        });
        for (std::size_t n = 0; n < Count; ++n) totals[n].add(partial[n]);
      }
    }
    std::array<double, Count> result;
    for (std::size_t n = 0; n < Count; ++n) result[n] = totals[n].total();
    return result;
  }

  double sum(const float* data, Index channel) const {
    return sums<1>(channel,
                   [=](Index i, Mask mask) { return std::array{load(data + i, mask)}; })[0];
  }
};

}  // namespace torchkeel::fast
