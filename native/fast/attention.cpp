// The forward pass of attention, with the online softmax of FlashAttention. Everything is
// transposed, so that the lanes are queries, and the softmax needs no sums across a vector.
#include <array>
#include <atomic>
#include <cmath>

#include "fast/exponential.h"
#include "fast/gemm.h"
#include "fast/packing.h"
#include "fast/replacement.h"
#include "fast/work_queue.h"
#include "fast/workspace.h"

namespace torchkeel::fast {
namespace {

extern Replacement attention;

constexpr Index kMostQueries = 256, kMostKeys = 128;  // in a block
constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

// A matrix for each head of each sequence.
template <typename Element>
struct Heads {
  Element* data;
  Index sequence_stride, head_stride, row_stride;

  Element* row(Index sequence, Index head, Index row = 0) const {
    return data + sequence * sequence_stride + head * head_stride + row * row_stride;
  }
  auto rows(Index sequence, Index head, Index first) const {
    return MatrixOf<std::remove_const_t<Element>>{row(sequence, head, first), row_stride, 1};
  }
};

template <typename Element, typename MaskElement>
struct Problem {
  Index sequences, heads, key_heads, queries, keys, width;
  float scale;
  bool is_causal;
  Heads<const Element> query, key, value;
  Heads<const MaskElement> mask;  // its data may be null
  Heads<Element> output;
  Heads<float> log_sums;
};

// The state of some queries. Each matrix has a column for each of them.
class Block {
 public:
  Block(Index queries, Index width)
      : columns_(round_up(queries, kLanes)), width_(width), pitch_(odd_lines(columns_)) {
    float* next = workspace();
    const auto take = [&](Index floats) { return std::exchange(next, next + odd_lines(floats)); };
    const Index rows = round_up(width, kLanes) + 1;
    queries_ = take(rows * round_up(columns_, kPanelWidth));
    sums_ = take(rows * pitch_);
    scores_ = take(kMostKeys * pitch_);
    maxima_ = take(columns_);
    totals_ = take(columns_);
    operand_ = next;
    std::fill_n(maxima_, columns_, kMinusInfinity);
    std::fill_n(totals_, columns_, 0);
    std::fill_n(sums_, width * pitch_, 0);
  }

  template <typename Element>
  void set_queries(MatrixOf<Element> queries, Index count) {
    query_panels_ = pack({0, count, width_}, queries.transposed(), queries_);
  }

  // The other steps take only the queries from `first` on, a multiple of kPanelWidth.
  template <typename Element>
  void set_mask(MatrixOf<Element> mask, Range queries, Index keys) {
    pack_into({0, queries.size(), keys}, mask.at(queries.begin, 0).transposed(),
              scores_ + queries.begin, pitch_, kPanelWidth);
  }

  template <typename Element>
  void score(MatrixOf<Element> keys, Index count, Index first, float scale, bool adds_mask) {
    Panels queries = query_panels_;
    queries.data += first / kPanelWidth * queries.panel_stride;
    multiply_panels({count, columns_ - first, width_}, widened(keys, count, width_, operand_),
                    queries, {scores_ + first, pitch_, scale, adds_mask ? 1.0f : 0.0f});
  }

  // The first key is that of query `diagonal`.
  void hide_later_keys(Index keys, Index first, Index diagonal) {
    for (Index key = 0; key < keys; ++key) {
      float* row = scores_ + key * pitch_;
      std::fill(row + first, row + std::clamp(diagonal + key, first, columns_), kMinusInfinity);
    }
  }

  // Turns the scores into weights, and scales what was summed before to the new maxima.
  void soften(Index keys, Index first) {
    const Index pitch = pitch_;
    for (Index j = first; j < columns_; j += kLanes) {
      float *const scores = scores_ + j, *const sums = sums_ + j;
      const Vec before = load(maxima_ + j);
      Vec most = before;
      for (Index key = 0; key < keys; ++key) most = maximum(most, load(scores + key * pitch));
      const Vec shift = most == kMinusInfinity ? Vec{} : most;
      Vec total{};
#pragma GCC unroll 2
      for (Index key = 0; key < keys; ++key) {
        const Vec weight = exponential(load(scores + key * pitch) - shift);
        store(scores + key * pitch, weight);
        total += weight;
      }
      const Vec decay = exponential(before - shift);
      for (Index i = 0, width = width_; i < width; ++i)
        store(sums + i * pitch, load(sums + i * pitch) * decay);
      store(totals_ + j, multiply_add(load(totals_ + j), decay, total));
      store(maxima_ + j, most);
    }
  }

  template <typename Element>
  void add_values(MatrixOf<Element> values, Index count, Index first) {
    const Index pitch = odd_lines(count);
    pack_into({0, count, width_}, values.transposed(), operand_, pitch, kPanelWidth);
    multiply_panels({width_, columns_ - first, count}, {operand_, pitch, 1},
                    {scores_ + first, pitch_, kPanelWidth}, {sums_ + first, pitch_, 1, 1});
  }

  // A query that sees no key gets zeros, as in PyTorch. Returns whether all results are finite.
  template <typename Element>
  bool finish(Index count, Element* output, Index output_stride, float* log_sums,
              Index log_stride) {
    const Index pitch = odd_lines(width_);
    pack_into({0, width_, count}, Matrix{sums_, 1, pitch_}, operand_, pitch, kPanelWidth);
    FiniteCheck check;
    for (Index i = 0; i < count; ++i) {
      const bool is_blind = totals_[i] == 0;
      const float factor = is_blind ? 1 : 1 / totals_[i];
      log_sums[i * log_stride] = is_blind ? 0 : maxima_[i] + std::log(totals_[i]);
      for_each_vector(width_, [&](Index j, Mask mask) {
        const Vec result = load(operand_ + i * pitch + j) * factor;
        check.add(result);
        store(output + i * output_stride + j, result, mask);
      });
    }
    return check.passed();
  }

 private:
  Index columns_, width_, pitch_;
  float *queries_, *sums_, *scores_, *maxima_, *totals_;
  float* operand_;  // the keys, the values, or the result
  Panels query_panels_{};
};

template <typename Element, typename MaskElement>
bool attend(const Problem<Element, MaskElement>& p, Index sequence, Index head, Range queries) {
  const Index key_head = head / (p.heads / p.key_heads);
  const Index keys = p.is_causal ? std::min(p.keys, queries.end) : p.keys;
  const Index step = even_block(keys, p.is_causal ? kMostKeys / 2 : kMostKeys);
  Block block(queries.size(), p.width);
  block.set_queries(p.query.rows(sequence, head, queries.begin), queries.size());
  for (Index key = 0; key < keys; key += step) {
    const Index count = std::min(step, keys - key),
                diagonal = p.is_causal ? key - queries.begin : -count;
    const Index first = std::max<Index>(diagonal, 0) / kPanelWidth * kPanelWidth;
    if (p.mask.data)
      block.set_mask(p.mask.rows(sequence, head, queries.begin).at(0, key), {first, queries.size()},
                     count);
    block.score(p.key.rows(sequence, key_head, key), count, first, p.scale, p.mask.data);
    if (diagonal + count > 0) block.hide_later_keys(count, first, diagonal);
    block.soften(count, first);
    block.add_values(p.value.rows(sequence, key_head, key), count, first);
  }
  return block.finish(queries.size(), p.output.row(sequence, head, queries.begin),
                      p.output.row_stride, p.log_sums.row(sequence, head, queries.begin),
                      p.log_sums.row_stride);
}

template <typename Element, typename MaskElement>
bool attend(const Problem<Element, MaskElement>& p) {
  const Index heads = p.sequences * p.heads;
  const Index threads = threads_for(2 * heads * p.queries * p.keys * p.width, kProductGrain);
  const Index most = std::clamp(heads * p.queries / threads, Index{kPanelWidth}, kMostQueries);
  const Index size = even_block(p.queries, most, kLanes), in_head = ceil_div(p.queries, size);
  std::atomic<bool> is_finite = true;
  WorkQueue(heads * in_head, threads).run([&](Index item) {
    // The last queries come first, since with a causal mask they have the most work.
    const Index head = item / in_head, first = (in_head - 1 - item % in_head) * size;
    const Range queries{first, std::min(first + size, p.queries)};
    if (is_finite && !attend(p, head / p.heads, head % p.heads, queries)) is_finite = false;
  });
  return is_finite;
}

struct Call {
  const Tensor &output, &log_sums;    // [sequence, query, head, ...]
  const Tensor &query, &key, &value;  // [sequence, head, position, width]
  const Tensor* mask;
  bool is_causal;
  std::optional<double> scale;
};

bool is_like(const Tensor& tensor, Dtype dtype, std::initializer_list<Index> sizes) {
  return tensor.holds(dtype) && tensor.has_sizes(sizes);
}

// A mask has two or four dimensions, and all but the last may be broadcast.
template <typename Element>
std::optional<Heads<const Element>> mask_of(const Tensor& mask, std::array<Index, 3> full,
                                            Index keys) {
  const Sizes sizes = mask.sizes();
  const Index last = sizes.count - 1;
  if ((last != 1 && last != 3) || sizes[last] != keys || mask.strides()[last] != 1) return {};
  Index strides[3] = {};
  for (Index i = 0; i < last; ++i) {
    if (sizes[i] != 1 && sizes[i] != full[i + 3 - last]) return {};
    strides[i + 3 - last] = sizes[i] == 1 ? 0 : mask.strides()[i];
  }
  return Heads<const Element>{mask.data<Element>(), strides[0], strides[1], strides[2]};
}

template <typename Element, typename MaskElement>
bool serve(const Call& call) {
  const auto& [output, log_sums, query, key, value, mask, is_causal, scale] = call;
  const Dtype dtype = query.dtype();
  if (!query.holds(dtype) || query.sizes().count != 4 || key.sizes().count != 4) return false;
  const Index sequences = query.sizes()[0], heads = query.sizes()[1], queries = query.sizes()[2];
  const Index width = query.sizes()[3], key_heads = key.sizes()[1], keys = key.sizes()[2];
  // With fewer queries, as in generation, most lanes would be empty.
  if (queries < kLanes || width > kBlockDepth ||
      !is_like(key, dtype, {sequences, key_heads, keys, width}) ||
      !is_like(value, dtype, {sequences, key_heads, keys, width}) || heads % key_heads != 0 ||
      !is_like(output, dtype, {sequences, queries, heads, width}) ||
      !is_like(log_sums, Dtype::kFloat32, {sequences, queries, heads})) {
    return false;
  }
  for (const Tensor* each : {&query, &key, &value, &output}) {
    if (each->strides()[3] != 1) return false;
  }
  const auto bias = mask ? mask_of<MaskElement>(*mask, {sequences, heads, queries}, keys)
                         : Heads<const MaskElement>{};
  if (!bias || !attention.accepts(2 * query.numel() * keys)) return false;

  const auto input = [](const Tensor& tensor) {
    const Index* strides = tensor.strides();
    return Heads<const Element>{tensor.data<Element>(), strides[0], strides[1], strides[2]};
  };
  const auto result = []<typename Type>(const Tensor& tensor, Type) {
    const Index* strides = tensor.strides();
    return Heads<Type>{tensor.mutable_data<Type>(), strides[0], strides[2], strides[1]};
  };
  return attend(Problem<Element, MaskElement>{
      sequences, heads, key_heads, queries, keys, width,
      static_cast<float>(scale.value_or(1 / std::sqrt(width))), is_causal, input(query), input(key),
      input(value), *bias, result(output, Element()), result(log_sums, float())});
}

// PyTorch passes the mask by value, which for this class is by reference to its own copy. Results
// that aren't finite are left to it, since where a NaN spreads depends on the blocks.
void flash_attention(const Tensor& output, const Tensor& log_sums, const Tensor& query,
                     const Tensor& key, const Tensor& value, double dropout, bool is_causal,
                     std::optional<Tensor>& mask, std::optional<double> scale) {
  const Call call{output, log_sums, query, key, value, given(mask), is_causal, scale};
  const auto serve_as = [&]<typename Element>(Element) {
    if (call.mask && call.mask->holds(Dtype::kFloat32)) return serve<Element, float>(call);
    return (!call.mask || call.mask->holds(query.dtype())) && serve<Element, Element>(call);
  };
  if (dropout != 0 || !(scale.value_or(1) > 0) || !with_float_type(query.dtype(), serve_as)) {
    attention.original(flash_attention)(output, log_sums, query, key, value, dropout, is_causal,
                                        mask, scale);
  }
}

Replacement attention("attention", flash_attention, [] {
  return dispatch_stub("flash_attention_kernel",
                       "PFvRKNS_6TensorES4_S4_S4_S4_dbSt8optionalIS2_ES5_IdEE");
});

}  // namespace
}  // namespace torchkeel::fast
