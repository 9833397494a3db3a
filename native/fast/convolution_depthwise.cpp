// Each task takes a band of rows of kLanes planes, which it interleaves.
#include <array>
#include <utility>
#include <vector>

#include "fast/convolution.h"
#include "fast/interleave.h"
#include "fast/work_queue.h"
#include "fast/workspace.h"

namespace torchkeel::fast {
namespace {

struct Tap {
  Index number;
  Index offset;  // in the source of a band
};

// With a spread, neighbouring outputs use different taps. Those that use the same form a phase.
class AxisPlan {
 public:
  explicit AxisPlan(const Axis& axis) : axis_(axis), phases_(axis.spread) {
    for (Index phase = 0; phase < axis.spread; ++phase) {
      for (Index tap = 0; tap < axis.taps; ++tap) {
        const Index position = phase * axis.stride - axis.padding + tap * axis.dilation;
        if (position % axis.spread != 0) continue;
        phases_[phase].push_back({tap, position / axis.spread});
        first_ = std::min(first_, position / axis.spread);
        last_ = std::max(last_, position / axis.spread);
      }
    }
    for (auto& taps : phases_) {
      for (Tap& tap : taps) tap.offset -= first_;
    }
  }

  const std::vector<std::vector<Tap>>& phases() const { return phases_; }

  // The inputs that some outputs read. Those begin at a multiple of the spread.
  Range source(Range outputs) const {
    return {outputs.begin / axis_.spread * axis_.stride + first_,
            (outputs.end - 1) / axis_.spread * axis_.stride + last_ + 1};
  }

 private:
  Axis axis_;
  std::vector<std::vector<Tap>> phases_;
  Index first_ = kMostElements, last_ = -kMostElements;
};

struct Phase {
  Index row, column;  // of its first output
  std::vector<Tap> taps;
};

// One item of work.
struct Band {
  Index plane, planes;
  Rectangle source, target;
  Index source_ahead, target_ahead;  // how far on the next lies
};

class Bands {
 public:
  explicit Bands(const Convolution& c)
      : window_(c.window), planes_(c.images * c.inputs), down_(c.window.down) {
    const AxisPlan across(window_.across);
    columns_ = across.source({0, window_.across.output});
    const Index spread = window_.down.spread,
                per_row = columns_.size() * window_.down.stride / spread;
    const Index rows =
        std::max<Index>(cached_floats() / 4 / kLanes / (per_row + window_.across.output), 4);
    height_ = even_block(window_.down.output, rows, spread);
    for (Index y = 0; y < spread; ++y) {
      for (Index x = 0; x < window_.across.spread; ++x) {
        Phase& phase = phases_.emplace_back(Phase{y, x, {}});
        for (const Tap& row : down_.phases()[y]) {
          for (const Tap& column : across.phases()[x]) {
            phase.taps.push_back({row.number * window_.across.taps + column.number,
                                  row.offset * columns_.size() + column.offset});
          }
        }
      }
    }
  }

  const std::vector<Phase>& phases() const { return phases_; }
  Index count() const { return ceil_div(planes_, kLanes) * in_a_plane(); }
  Index tasks() const {
    return std::min(count(),
                    threads_for(planes_ * window_.output_size() * window_.taps(), 1 << 17));
  }

  Band operator[](Index i) const {
    const Index plane = i / in_a_plane() * kLanes, top = i % in_a_plane() * height_;
    const Range rows{top, std::min(top + height_, window_.down.output)};
    const Range source_rows = down_.source(rows);
    const bool is_last = rows.end == window_.down.output;
    const Index next_source_row =
        is_last ? kLanes * window_.down.input : down_.source({rows.end, rows.end + 1}).begin;
    const Index next_row = is_last ? kLanes * window_.down.output : rows.end;
    return {plane,
            planes_ - plane,
            {source_rows, columns_},
            {rows, {0, window_.across.output}},
            (next_source_row - std::max<Index>(source_rows.begin, 0)) * window_.across.input,
            (next_row - top) * window_.across.output};
  }

  bool fit_in_workspace() const {
    return ((*this)[0].source.size() + (*this)[0].target.size()) * kLanes <= kWorkspaceFloats;
  }

  // Interleaves its input at the start of the workspace.
  Vec* read(const Band& band, const float* input) const {
    Vec* source = reinterpret_cast<Vec*>(workspace());
    const Index size = window_.input_size();
    interleave(
        {input + band.plane * size, band.planes, size, window_.down.input, window_.across.input},
        band.source, source, band.source_ahead);
    return source;
  }

  template <typename Float>
  Planes<Float> target_planes(const Band& band, Float* output) const {
    const Index size = window_.output_size();
    return {output + band.plane * size, band.planes, size, window_.down.output,
            window_.across.output};
  }

 private:
  Index in_a_plane() const { return ceil_div(window_.down.output, height_); }

  Window window_;
  Index planes_;
  AxisPlan down_;
  Range columns_;
  Index height_;
  std::vector<Phase> phases_;
};

// The outputs of one phase, and where their windows begin.
struct Grid {
  Index rows, columns;
  const Vec* source;
  Index source_row_step, source_step;
  Vec* target;
  Index target_row_step, target_step;
};

Grid grid_of(const Window& window, const Band& band, const Phase& phase, Vec* source) {
  const auto& [down, across] = window;
  return {ceil_div(band.target.rows.size() - phase.row, down.spread),
          ceil_div(across.output - phase.column, across.spread),
          source,
          down.stride * band.source.columns.size(),
          across.stride,
          source + band.source.size() + phase.row * across.output + phase.column,
          down.spread * across.output,
          across.spread};
}

// Sums `Count` outputs at a time. The last of a row overlap those before.
template <int Count, int Step>
void convolve(const Grid grid, const std::vector<Tap>& taps, const float* weights, Index pitch,
              Vec bias) {
  const Tap *first = taps.data(), *end = first + taps.size();
  for (Index y = 0; y < grid.rows; ++y) {
    for (Index x = 0; x < grid.columns; x += Count) {
      x = std::min(x, grid.columns - Count);
      const Vec* windows = grid.source + y * grid.source_row_step + x * Step;
      Vec sums[Count] = {};
      for (const Tap* tap = first; tap != end; ++tap) {
        const Vec weight = load(weights + tap->number * pitch), *from = windows + tap->offset;
        asm("" : "+r"(from));  // or the compiler works out each address anew
#pragma GCC unroll 8
        for (int i = 0; i < Count; ++i) sums[i] = multiply_add(from[i * Step], weight, sums[i]);
      }
      Vec* to = grid.target + y * grid.target_row_step + x * grid.target_step;
#pragma GCC unroll 8
      for (int i = 0; i < Count; ++i, to += grid.target_step) {
        asm("" : "+r"(to));
        *to = sums[i] + bias;
      }
    }
  }
}

// Adds the products of `Count` taps with the gradient to their totals.
template <int Count>
void correlate(const Grid grid, const Tap* taps, double* totals, Index pitch) {
  constexpr Index kRun =
      32;  // of terms that are summed apart, since errors grow with a sum's length
  Vec sums[Count] = {}, earlier[Count] = {};
  Index offsets[Count], left = kRun;
  for (int i = 0; i < Count; ++i) offsets[i] = taps[i].offset;
  for (Index y = 0; y < grid.rows; ++y) {
    const Vec* window = grid.source + y * grid.source_row_step;
    const Vec* gradient = grid.target + y * grid.target_row_step;
    for (Index x = 0; x < grid.columns; ++x, window += grid.source_step) {
      Vec factor = gradient[x];
      asm("" : "+v"(factor), "+r"(window));  // or the compiler steps a pointer for each tap
#pragma GCC unroll 9
      for (int i = 0; i < Count; ++i) sums[i] = multiply_add(window[offsets[i]], factor, sums[i]);
      if (--left > 0) continue;
      left = kRun;
      asm("" : "+m"(earlier));  // there are no registers for these
#pragma GCC unroll 9
      for (int i = 0; i < Count; ++i) earlier[i] += std::exchange(sums[i], Vec{});
    }
  }
#pragma GCC unroll 9
  for (int i = 0; i < Count; ++i) {
    alignas(64) float lanes[kLanes];
    store(lanes, earlier[i] + sums[i]);
    for (int lane = 0; lane < kLanes; ++lane) totals[taps[i].number * pitch + lane] += lanes[lane];
  }
}

constexpr int kMostOutputs = 8, kMostSums = 9;

constexpr auto kConvolve = []<int... I>(std::integer_sequence<int, I...>) {
  return std::array{std::array{convolve<I + 1, 1>, convolve<I + 1, 2>}...};
}(std::make_integer_sequence<int, kMostOutputs>());

constexpr auto kCorrelate = []<int... I>(std::integer_sequence<int, I...>) {
  return std::array{correlate<I + 1>...};
}(std::make_integer_sequence<int, kMostSums>());

// Lanes run on from one image into the next. So a table with a column for each channel repeats its
// first columns at the end.
Index table_pitch(const Convolution& c) { return odd_lines(c.inputs + kLanes); }

bool forward(const Convolution& c, const float* input, const float* weight, const float* bias,
             float* output) {
  const Index taps = c.window.taps(), pitch = table_pitch(c);
  if (!are_finite(weight, c.inputs * taps)) return false;
  std::vector<float> table((taps + 1) * pitch);  // a row for each tap, then the bias
  for (Index column = 0; column < c.inputs + kLanes; ++column) {
    const Index channel = column % c.inputs;
    for (Index tap = 0; tap < taps; ++tap)
      table[tap * pitch + column] = weight[channel * taps + tap];
    if (bias) table[taps * pitch + column] = bias[channel];
  }
  const Bands bands(c);
  WorkQueue(bands.count(), bands.tasks()).run([&](Index i) {
    const Band band = bands[i];
    Vec* source = bands.read(band, input);
    const float* weights = &table[band.plane % c.inputs];
    for (const Phase& phase : bands.phases()) {
      const Grid grid = grid_of(c.window, band, phase, source);
      if (grid.columns <= 0) continue;
      kConvolve[even_block(grid.columns, kMostOutputs) - 1][grid.source_step - 1](
          grid, phase.taps, weights, pitch, load(weights + taps * pitch));
    }
    deinterleave(source + band.source.size(), band.target, bands.target_planes(band, output),
                 band.target_ahead);
  });
  return true;
}

bool input_gradient(const Convolution& c, const float* gradient, const float* weight,
                    float* result) {
  return forward(c.reversed(), gradient, weight, nullptr, result);
}

bool weight_gradient(const Convolution& c, const float* gradient, const float* input,
                     float* result) {
  const Bands bands(c);
  const Index taps = c.window.taps(), pitch = table_pitch(c), tasks = bands.tasks();
  const Index together = even_block(taps, kMostSums);
  const Phase& phase = bands.phases().front();
  std::vector<double> tables(tasks * taps * pitch);
  parallel(tasks, [&](Index task) {
    const Range own = share(bands.count(), tasks, task);
    for (Index i = own.begin; i < own.end; ++i) {
      const Band band = bands[i];
      const Grid grid = grid_of(c.window, band, phase, bands.read(band, input));
      interleave(bands.target_planes(band, gradient), band.target, grid.target, band.target_ahead);
      // Lanes past the last plane repeat it, and must not be counted again.
      for (Index j = 0; band.planes < kLanes && j < band.target.size(); ++j) {
        grid.target[j] = keep(grid.target[j], first_lanes(band.planes));
      }
      double* totals = &tables[task * taps * pitch + band.plane % c.inputs];
      for (Index tap = 0; tap < taps; tap += together) {
        kCorrelate[std::min(together, taps - tap) - 1](grid, &phase.taps[tap], totals, pitch);
      }
    }
  });
  for (Index channel = 0; channel < c.inputs; ++channel) {
    for (Index tap = 0; tap < taps; ++tap) {
      double sum = 0;
      for (Index column = channel; column < c.inputs + kLanes; column += c.inputs) {
        for (Index task = 0; task < tasks; ++task)
          sum += tables[(task * taps + tap) * pitch + column];
      }
      result[channel * taps + tap] = static_cast<float>(sum);
    }
  }
  return are_finite(result, c.inputs * taps);
}

}  // namespace

const Method kDepthwise{forward, input_gradient, weight_gradient};

bool suits_depthwise(const Convolution& c) {
  return Bands(c).fit_in_workspace() && Bands(c.reversed()).fit_in_workspace();
}

}  // namespace torchkeel::fast
