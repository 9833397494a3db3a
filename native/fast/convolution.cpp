// Decides which of the convolutions that PyTorch sends to oneDNN are ours.
#include "fast/convolution.h"

#include <optional>
#include <tuple>

#include "fast/channels.h"
#include "fast/replacement.h"

namespace torchkeel::fast {
namespace {

extern Replacement convolution, convolution_backward;

struct Options {
  Sizes padding, stride, dilation;
  Index groups;
};

struct Choice : Convolution {
  const Method* method;
};

const Method* method_for(const Convolution& c, bool is_dense, const float* weight) {
  if (!is_dense) return suits_depthwise(c) ? &kDepthwise : nullptr;
  if (suits_winograd(c, weight)) return &kWinograd;
  return suits_dense(c) ? &kDense : nullptr;
}

// Nothing if the arguments are wrong, or if we have no kernel for them.
std::optional<Choice> describe(const Tensor& input, const Tensor& weight, const Options& options) {
  if (!input.is_plain() || !weight.is_plain() || wants_reduced_precision(Float32Work::kConvolution))
    return {};
  const Sizes x = input.sizes(), w = weight.sizes();
  const auto& [padding, stride, dilation, groups] = options;
  if (x.count != 4 || w.count != 4 || padding.count != 2 || stride.count != 2 ||
      dilation.count != 2)
    return {};
  const bool is_dense = groups == 1 && w[1] == x[1];
  const bool is_depthwise = groups == x[1] && groups == w[0] && w[1] == 1;
  if (!is_dense && !is_depthwise) return {};

  Axis axes[2];
  for (int i = 0; i < 2; ++i) {
    if (padding[i] < 0 || stride[i] < 1 || dilation[i] < 1) return {};
    const Index room = x[2 + i] + 2 * padding[i] - (w[2 + i] - 1) * dilation[i] - 1;
    if (room < 0) return {};
    axes[i] = {x[2 + i], room / stride[i] + 1, w[2 + i], stride[i], padding[i], dilation[i]};
  }
  const Convolution c{x[0], x[1], w[0], {axes[0], axes[1]}};
  const Index outputs = c.images * c.outputs * c.window.output_size();
  if (!c.window.is_supported() || std::max(input.numel(), outputs) > kMostElements) return {};
  if (const Method* method = method_for(c, is_dense, weight.data())) return Choice{c, method};
  return {};
}

Index work_of(const Convolution& c, const Tensor& weight) {
  return c.images * c.window.output_size() * weight.numel();
}

Tensor convolve(const Tensor& input, const Tensor& weight, const std::optional<Tensor>& bias,
                Sizes padding, Sizes stride, Sizes dilation, Index groups) {
  const auto c = describe(input, weight, {padding, stride, dilation, groups});
  const Tensor* biases = given(bias);
  if (c && (!biases || (biases->is_plain() && biases->has_sizes({c->outputs}))) &&
      convolution.accepts(work_of(*c, weight))) {
    Tensor output =
        Tensor::empty({c->images, c->outputs, c->window.down.output, c->window.across.output});
    if (c->method->forward(*c, input.data(), weight.data(), biases ? biases->data() : nullptr,
                           output.mutable_data())) {
      return output;
    }
  }
  return convolution.original(convolve)(input, weight, bias, padding, stride, dilation, groups);
}

Tensor bias_gradient(const Tensor& gradient) {
  const Channels channels(gradient);
  Tensor result = Tensor::empty({channels.count});
  channels.for_each([&, from = gradient.data(), to = result.mutable_data()](Index channel) {
    to[channel] = static_cast<float>(channels.sum(from, channel));
  });
  return result;
}

bool is_gradient_of(const Convolution& c, const Tensor& gradient) {
  return gradient.is_plain() &&
         gradient.has_sizes({c.images, c.outputs, c.window.down.output, c.window.across.output});
}

// The gradients of the input, the weight and the bias, where they are wanted.
std::tuple<Tensor, Tensor, Tensor> differentiate(const Tensor& input, const Tensor& gradient,
                                                 const Tensor& weight, Sizes padding, Sizes stride,
                                                 Sizes dilation, Index groups,
                                                 std::array<bool, 3> wanted) {
  const auto original = [&](std::array<bool, 3> mask) {
    return convolution_backward.original(differentiate)(input, gradient, weight, padding, stride,
                                                        dilation, groups, mask);
  };
  const auto c = describe(input, weight, {padding, stride, dilation, groups});
  if (!c || !is_gradient_of(*c, gradient) || !convolution_backward.accepts(work_of(*c, weight)))
    return original(wanted);

  Tensor of_input, of_weight, of_bias;
  bool is_right = true;
  if (wanted[0] && c->method == &kDense && stride[0] * stride[1] > 1) {
    of_input = std::get<0>(original({true, false, false}));
  } else if (wanted[0]) {
    of_input = Tensor::empty(input.sizes());
    is_right =
        c->method->input_gradient(*c, gradient.data(), weight.data(), of_input.mutable_data());
  }
  if (is_right && (wanted[1] || wanted[2])) {  // PyTorch returns it for either
    of_weight = Tensor::empty(weight.sizes());
    is_right =
        c->method->weight_gradient(*c, gradient.data(), input.data(), of_weight.mutable_data());
  }
  if (!is_right) {
    of_input = {}, of_weight = {};
    return original(wanted);
  }
  if (wanted[2]) of_bias = bias_gradient(gradient);
  return {std::move(of_input), std::move(of_weight), std::move(of_bias)};
}

Replacement convolution("convolution", convolve, [] {
  return linked_function(
      "_ZN2at6native18mkldnn_convolutionERKNS_6TensorES3_RKSt8optionalIS1_EN3c108ArrayRefIlEESA_SA_"
      "l");
});
Replacement convolution_backward("convolution_backward", differentiate, [] {
  return dispatch_stub(
      "mkldnn_convolution_backward_stub",
      "PFSt5tupleIJNS_6TensorES3_S3_EERKS3_S6_S6_N3c108ArrayRefIlEES9_S9_lSt5arrayIbLm3EEE");
});

}  // namespace
}  // namespace torchkeel::fast
