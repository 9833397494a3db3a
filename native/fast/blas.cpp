// The BLAS functions through which PyTorch's products go: mm, addmm, bmm and mv, their gradients,
// and those inside other operators. Their matrices are column-major, so we compute the transpose:
// b' * a'.
#include "fast/gemm.h"
#include "fast/replacement.h"
#include "fast/torch.h"

namespace torchkeel::fast {
namespace {

extern Replacement product, batched_product, matrix_vector_product, product_of_16_bits;

bool is_transposed(const char* flag) { return *flag != 'n' && *flag != 'N'; }

template <typename Element>
MatrixOf<Element> transpose_of(const Element* data, Index leading, bool transposed) {
  return {data, transposed ? 1 : leading, transposed ? leading : 1};
}

// With a zero side or `alpha`, BLAS must not read the factors, which could hold NaNs.
bool is_ours(Shape shape, float alpha) {
  return std::min({shape.rows, shape.columns, shape.depth}) > 0 && alpha != 0;
}

void sgemm(const char* a_flag, const char* b_flag, const int* m, const int* n, const int* k,
           const float* alpha, const float* a, const int* lda, const float* b, const int* ldb,
           const float* beta, float* c, const int* ldc) {
  const Shape shape{*n, *m, *k};
  if (!is_ours(shape, *alpha) || !product.accepts(shape.volume())) {
    return product.original(sgemm)(a_flag, b_flag, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc);
  }
  gemm(shape, transpose_of(b, *ldb, is_transposed(b_flag)),
       transpose_of(a, *lda, is_transposed(a_flag)), {c, *ldc, *alpha, *beta});
}

void sgemm_batch(int layout, const int* a_flag, const int* b_flag, const int* m, const int* n,
                 const int* k, const float* alpha, const float** a, const int* lda, const float** b,
                 const int* ldb, const float* beta, float** c, const int* ldc, int groups,
                 const int* counts) {
  constexpr int kColumnMajor = 102, kNotTransposed = 111;
  const Shape shape{*n, *m, *k};
  if (layout != kColumnMajor || groups != 1 || !is_ours(shape, *alpha) ||
      !batched_product.accepts(*counts * shape.volume())) {
    return batched_product.original(sgemm_batch)(layout, a_flag, b_flag, m, n, k, alpha, a, lda, b,
                                                 ldb, beta, c, ldc, groups, counts);
  }
  const auto multiply = [&](Index i) {
    gemm(shape, transpose_of(b[i], *ldb, *b_flag != kNotTransposed),
         transpose_of(a[i], *lda, *a_flag != kNotTransposed), {c[i], *ldc, *alpha, *beta});
  };
  // Each thread takes whole matrices. If those left over are large, all threads share each.
  const Index count = *counts, threads = threads_for(count * product_work(shape), kProductGrain);
  const Index left_over = product_work(shape) >= threads * kProductGrain ? count % threads : 0;
  parallel(threads, [&](Index thread) {
    const Range own = share(count - left_over, threads, thread);
    for (Index i = own.begin; i < own.end; ++i) multiply(i);
  });
  for (Index i = count - left_over; i < count; ++i) multiply(i);
}

void sgemv(const char* flag, const int* m, const int* n, const float* alpha, const float* a,
           const int* lda, const float* x, const int* x_stride, const float* beta, float* y,
           const int* y_stride) {
  const Shape shape = is_transposed(flag) ? Shape{1, *n, *m} : Shape{1, *m, *n};
  if (!is_ours(shape, *alpha) || *x_stride != 1 || *y_stride != 1 ||
      !matrix_vector_product.accepts(shape.volume())) {
    return matrix_vector_product.original(sgemv)(flag, m, n, alpha, a, lda, x, x_stride, beta, y,
                                                 y_stride);
  }
  gemm(shape, {x, shape.depth, 1}, transpose_of(a, *lda, is_transposed(flag)),
       {y, shape.columns, *alpha, *beta});
}

// PyTorch's own loops, for the types that neither MKL nor oneDNN can multiply on this processor.
void fallback_gemm(Dtype dtype, int a_flag, int b_flag, Index m, Index n, Index k,
                   const Scalar& alpha, const void* a, Index lda, const void* b, Index ldb,
                   const Scalar& beta, void* c, Index ldc) {
  const Shape shape{n, m, k};
  const bool is_done = with_16_bit_type(dtype, [&]<typename Element>(Element) {
    const auto factor = alpha.as_float(), kept = beta.as_float();
    if (!is_ours(shape, factor.value_or(0)) || !kept ||
        !product_of_16_bits.accepts(shape.volume())) {
      return false;
    }
    gemm(shape, transpose_of(static_cast<const Element*>(b), ldb, b_flag != 0),
         transpose_of(static_cast<const Element*>(a), lda, a_flag != 0),
         {static_cast<Element*>(c), ldc, *factor, *kept});
    return true;
  });
  if (is_done) return;
  product_of_16_bits.original(fallback_gemm)(dtype, a_flag, b_flag, m, n, k, alpha, a, lda, b, ldb,
                                             beta, c, ldc);
}

Replacement product("product", sgemm, [] { return linked_function("sgemm_"); });
Replacement batched_product("batched_product", sgemm_batch,
                            [] { return linked_function("cblas_sgemm_batch"); });
Replacement matrix_vector_product("matrix_vector_product", sgemv,
                                  [] { return linked_function("sgemv_"); });
Replacement product_of_16_bits("product_of_16_bits", fallback_gemm, [] {
  return dispatch_stub(
      "gemm_stub", "PFvN3c1010ScalarTypeENS0_13TransposeTypeES4_lllRKNS2_6ScalarEPKvlS9_lS7_PvlE",
      "cpublas");
});

}  // namespace
}  // namespace torchkeel::fast
