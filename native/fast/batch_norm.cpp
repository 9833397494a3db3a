// Batch norm of contiguous tensors. In training, all passes over a channel are made while it is in
// the cache, and the last fetches the next channel. PyTorch has a scalar loop for the statistics.
#include <cmath>
#include <tuple>
#include <vector>

#include "fast/channels.h"
#include "fast/replacement.h"

namespace torchkeel::fast {
namespace {

extern Replacement batch_norm, batch_norm_backward;

using Optional = std::optional<Tensor>;

bool has_planes(const Tensor& input) {
  return input.is_plain() && input.sizes().count > 2 && Channels(input).plane_size >= 8;
}

// Whether each is absent, or has one float for each channel.
bool are_per_channel(const Channels& channels, std::initializer_list<const Tensor*> tensors) {
  return std::all_of(tensors.begin(), tensors.end(), [&](const Tensor* tensor) {
    return !tensor || !tensor->is_defined() ||
           (tensor->is_plain() && tensor->has_sizes({channels.count}));
  });
}

const float* readable(const Tensor* tensor) {
  return tensor && tensor->is_defined() ? tensor->data() : nullptr;
}
float* writable(const Tensor* tensor) {
  return tensor && tensor->is_defined() ? tensor->mutable_data() : nullptr;
}

struct Moments {
  double mean, squared_deviations;
};

// The second pass also corrects the first one's rounding.
Moments moments_of(const Channels& channels, const float* x, Index channel) {
  const double count = channels.elements();
  const auto centre = static_cast<float>(channels.sum(x, channel) / count);
  const auto [excess, squares] = channels.sums<2>(channel, [=](Index i, Mask mask) {
    const Vec deviation = load(x + i, mask) - centre;
    return std::array{deviation, deviation * deviation};
  });
  return {centre + excess / count, std::max(squares - excess * excess / count, 0.0)};
}

// What is done to each element of a channel.
struct Affine {
  float scale, shift;

  Vec operator()(Vec x) const { return multiply_add(x, broadcast(scale), broadcast(shift)); }
};

// Each pointer may be null.
struct Parameters {
  const float *weights, *biases;

  Affine affine(Index channel, float mean, float inverse_deviation) const {
    const float scale = inverse_deviation * (weights ? weights[channel] : 1);
    return {scale, std::fma(-mean, scale, biases ? biases[channel] : 0)};
  }
};

// The end of the input was written last, and is still in the cache. So this goes backwards, which
// also leaves the start of the output there for the next operator.
void apply(const Channels& channels, const std::vector<Affine>& affines, const float* x, float* y) {
  const Index size = channels.plane_size, together = ceil_div(1 << 15, size);
  parallel_ranges(channels.images * channels.count, size, [=, &affines](Range own) {
    for (Index end = own.end; end > own.begin; end -= together) {
      for (Index plane = std::max(own.begin, end - together); plane < end; ++plane) {
        const Affine affine = affines[plane % channels.count];
        for_each_vector(size, [=, first = plane * size](Index i, Mask mask) {
          store(y + first + i, affine(load(x + first + i, mask)), mask);
        });
      }
    }
  });
}

std::vector<Moments> train(const Channels& channels, Parameters parameters, double epsilon,
                           const float* x, float* y, float* means, float* inverses) {
  std::vector<Moments> moments(channels.count);
  channels.for_each([&](Index c) {
    moments[c] = moments_of(channels, x, c);
    means[c] = moments[c].mean;
    inverses[c] = 1 / std::sqrt(moments[c].squared_deviations / channels.elements() + epsilon);
    channels.fill(c, y,
                  [x, next = x + channels.plane_size,
                   affine = parameters.affine(c, means[c], inverses[c])](Index i, Mask mask) {
                    __builtin_prefetch(next + i, 0, 2);
                    return affine(load(x + i, mask));
                  });
  });
  return moments;
}

// The result and, in training, each channel's mean and inverse standard deviation.
std::tuple<Tensor, Tensor, Tensor> normalize(const Tensor& input, const Optional& weight,
                                             const Optional& bias, const Optional& running_mean,
                                             const Optional& running_variance, bool is_training,
                                             double momentum, double epsilon) {
  const auto original = [&] {
    return batch_norm.original(normalize)(input, weight, bias, running_mean, running_variance,
                                          is_training, momentum, epsilon);
  };
  if (!(epsilon > 0) || !has_planes(input)) return original();
  const Channels channels(input);
  if (!are_per_channel(
          channels, {given(weight), given(bias), given(running_mean), given(running_variance)})) {
    return original();
  }
  const float *old_means = readable(given(running_mean)),
              *old_variances = readable(given(running_variance));
  if (!(is_training || (old_means && old_variances)) || !batch_norm.accepts(input.numel()))
    return original();

  const Parameters parameters{readable(given(weight)), readable(given(bias))};
  const Index saved = is_training ? channels.count : 0;
  Tensor output = Tensor::empty(input.sizes()), means = Tensor::empty({saved}),
         inverses = Tensor::empty({saved});
  if (!is_training) {
    std::vector<Affine> affines(channels.count);
    for (Index c = 0; c < channels.count; ++c) {
      affines[c] = parameters.affine(c, old_means[c], 1 / std::sqrt(old_variances[c] + epsilon));
    }
    apply(channels, affines, input.data(), output.mutable_data());
    return {std::move(output), std::move(means), std::move(inverses)};
  }
  const std::vector<Moments> moments =
      train(channels, parameters, epsilon, input.data(), output.mutable_data(),
            means.mutable_data(), inverses.mutable_data());
  // Floats overflow sooner than PyTorch's doubles.
  if (!std::ranges::all_of(moments, [](Moments each) {
        return std::isfinite(each.mean + each.squared_deviations);
      })) {
    output = {};
    return original();
  }
  const auto update = [&](const Optional& running, auto value) {
    float* to = writable(given(running));
    for (Index c = 0; to && c < channels.count; ++c)
      to[c] = momentum * value(moments[c]) + (1 - momentum) * to[c];
  };
  update(running_mean, [](Moments each) { return each.mean; });
  update(running_variance,
         [&](Moments each) { return each.squared_deviations / (channels.elements() - 1); });
  return {std::move(output), std::move(means), std::move(inverses)};
}

// The first three are undefined where they are not wanted.
void differentiate(Tensor& of_input, Tensor& of_weight, Tensor& of_bias, const Tensor& gradient,
                   const Tensor& input, const Tensor& weight, const Tensor& running_mean,
                   const Tensor& running_variance, const Tensor& means, const Tensor& inverses,
                   bool is_training, double epsilon) {
  const auto is_like_input = [&](const Tensor& other) {
    return other.is_plain() && other.numel() == input.numel();
  };
  if (!is_training || !has_planes(input) || !is_like_input(gradient) ||
      (of_input.is_defined() && !is_like_input(of_input)) || !means.is_plain() ||
      !inverses.is_plain() ||
      !are_per_channel(Channels(input), {&of_weight, &of_bias, &weight, &means, &inverses}) ||
      !batch_norm_backward.accepts(input.numel())) {
    return batch_norm_backward.original(differentiate)(
        of_input, of_weight, of_bias, gradient, input, weight, running_mean, running_variance,
        means, inverses, is_training, epsilon);
  }
  const Channels channels(input);
  const float *x = input.data(), *dy = gradient.data(), *weights = readable(&weight);
  const float *mean = means.data(), *inverse = inverses.data();
  channels.for_each(
      [=, dx = writable(&of_input), dw = writable(&of_weight), db = writable(&of_bias)](Index c) {
        const float centre = mean[c];
        const auto [sum, product] = channels.sums<2>(c, [=](Index i, Mask mask) {
          const Vec value = load(dy + i, mask);
          return std::array{value, value * (load(x + i, mask) - centre)};
        });
        if (dw) dw[c] = product * inverse[c];
        if (db) db[c] = sum;
        if (!dx) return;
        const float average = sum / channels.elements();
        const float slope = product * inverse[c] * inverse[c] / channels.elements();
        const float scale = inverse[c] * (weights ? weights[c] : 1);
        channels.fill(c, dx, [=, next = channels.plane_size](Index i, Mask mask) {
          __builtin_prefetch(x + next + i, 0, 2);
          __builtin_prefetch(dy + next + i, 0, 2);
          return multiply_add(centre - load(x + i, mask), broadcast(slope),
                              load(dy + i, mask) - average) *
                 scale;
        });
      });
}

Replacement batch_norm("batch_norm", normalize, [] {
  return linked_function(
      "_ZN2at6native14batch_norm_cpuERKNS_6TensorERKSt8optionalIS1_ES7_S7_S7_bdd");
});
Replacement batch_norm_backward("batch_norm_backward", differentiate, [] {
  return dispatch_stub("batch_norm_cpu_backward_stub",
                       "PFvRNS_6TensorES3_S3_RKS2_S5_S5_S5_S5_S5_S5_bdE");
});

}  // namespace
}  // namespace torchkeel::fast
