// The products of linear layers, taken before PyTorch chooses a library for them. In float32, that
// saves a pass over the result, in which PyTorch fills it with the bias. In 16 bits it takes those
// with few rows from oneDNN, which repacks all the weights on each call.
#include "fast/gemm.h"
#include "fast/multiply.h"
#include "fast/replacement.h"

namespace torchkeel::fast {
namespace {

extern Replacement linear, linear_without_bias;

template <typename Element>
std::optional<MatrixOf<Element>> matrix_of(const Tensor& tensor, Dtype dtype) {
  if (!tensor.holds(dtype)) return {};
  const Index* strides = tensor.strides();
  if (strides[0] != 1 && strides[1] != 1) return {};
  return MatrixOf<Element>{tensor.data<Element>(), strides[0], strides[1]};
}

// The operator has checked that the shapes of the matrices agree. `bias` may be null.
template <typename Element>
bool apply(const Tensor& input, const Tensor& weight, const Tensor* bias, const Tensor& result,
           Replacement& kernel) {
  constexpr bool kIs16Bit = SixteenBit<Element>;
  const Dtype dtype = result.dtype();
  const auto a = matrix_of<Element>(input, dtype), b = matrix_of<Element>(weight, dtype);
  if (!a || !b || !result.is_plain(dtype)) return false;
  const Shape shape{result.sizes()[0], result.sizes()[1], input.sizes()[1]};
  if (bias && !(bias->is_plain(dtype) && bias->has_sizes({shape.columns}))) {
    return false;
  }
  // Weights that lie the other way are widened into panels, which keeps up with fewer rows.
  const Index most_rows = b->row_stride == 1 ? kFewRows : 4;
  if (kIs16Bit ? shape.rows > most_rows : wants_reduced_precision(Float32Work::kProduct)) {
    return false;
  }
  // `out` may be the bias itself, which PyTorch reads before it writes.
  Element* to = result.mutable_data<Element>();
  const Element* column_bias = bias ? bias->data<Element>() : nullptr;
  if (bias && to < column_bias + shape.columns && column_bias < to + result.numel()) return false;
  if (!kernel.accepts(shape.volume())) return false;
  gemm(shape, *a, *b, {to, shape.columns, 1, 0, column_bias});
  return true;
}

// `self` is PyTorch's object for the call.
void addmm(void* self, const Tensor& bias, const Tensor& input, const Tensor& weight,
           const Scalar& beta, const Scalar& alpha, const Tensor& result) {
  const auto serve = [&]<typename Element>(Element) {
    return apply<Element>(input, weight, &bias, result, linear);
  };
  if (beta.as_float() != 1 || alpha.as_float() != 1 || !with_float_type(result.dtype(), serve)) {
    linear.original(addmm)(self, bias, input, weight, beta, alpha, result);
  }
}

void mm(void* self, const Tensor& input, const Tensor& weight, const Tensor& result) {
  const auto serve = [&]<typename Element>(Element) {
    return apply<Element>(input, weight, nullptr, result, linear_without_bias);
  };
  if (!with_16_bit_type(result.dtype(), serve)) {
    linear_without_bias.original(mm)(self, input, weight, result);
  }
}

Replacement linear("linear", addmm, [] {
  return linked_function(
      "_ZN2at6native24structured_addmm_out_cpu4implERKNS_6TensorES4_S4_RKN3c106ScalarES8_S4_");
});
Replacement linear_without_bias("linear_without_bias", mm, [] {
  return linked_function("_ZN2at6native21structured_mm_out_cpu4implERKNS_6TensorES4_S4_");
});

}  // namespace
}  // namespace torchkeel::fast
