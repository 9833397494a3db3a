// The windows of the input form a matrix, with a row for each tap of each channel and a column for
// each output position. Only one cached block of it exists at a time.
#include <memory>
#include <numeric>

#include "fast/convolution.h"
#include "fast/dots.h"
#include "fast/gemm.h"
#include "fast/packing.h"
#include "fast/work_queue.h"
#include "fast/workspace.h"

namespace torchkeel::fast {
namespace {

// The matrix's columns, in blocks. Large images are cut alike, so that one plan serves them all.
// Small ones are joined, so that they fill the vectors.
class ColumnBlocks {
 public:
  ColumnBlocks(const Convolution& c, Index widest)
      : runs_(c.window.output_size() >= 2 * widest ? c.images : 1),
        run_length_(c.images / runs_ * c.window.output_size()),
        width_(even_block(run_length_, widest, kPanelWidth)) {}

  Index count() const { return runs_ * ceil_div(run_length_, width_); }
  Index first_image(Index block) const { return block % runs_; }
  Range positions(Index block) const {  // counted from that image
    const Index begin = block / runs_ * width_;
    return {begin, std::min(begin + width_, run_length_)};
  }

 private:
  Index runs_, run_length_, width_;
};

// Where the vectors of a block go.
struct Layout {
  Index row_stride, panel_stride;
};

class Packer {
 public:
  Packer(const Window& window, const float* images, Index channels)
      : window_(window), images_(images), image_stride_(channels * window.input_size()) {}

  void select(const ColumnBlocks& blocks, Index block) {
    const Range positions = blocks.positions(block);
    if (positions.begin != planned_.begin)
      plan_.build(window_, planned_ = positions, image_stride_);
    image_ = images_ + blocks.first_image(block) * image_stride_;
  }

  Panels pack(Range channels, float* packed, Layout layout) const {
    const Index taps = window_.taps(), plane_size = window_.input_size(), width = planned_.size();
    with_step(window_, [&](auto step) {
      in_groups(channels, [&](Index first, auto count) {
        const float* planes = image_ + first * plane_size;
        float* rows = packed + (first - channels.begin) * taps * layout.row_stride;
        const Index row_stride = layout.row_stride, channel_stride = taps * row_stride;
        const Load* next = plan_.loads();
        for (Index j = 0; j < width; j += kLanes) {
          float* to = rows + j / kPanelWidth * layout.panel_stride + j % kPanelWidth;
#pragma GCC unroll 4
          for (int i = 0; i < count.value; ++i)
            __builtin_prefetch(planes + (count + i) * plane_size + next[taps / 2].offset, 0, 2);
          for (Index tap = 0; tap < taps; ++tap, to += row_stride) {
            const auto values = read_tap<step, count>(next, planes, plane_size);
#pragma GCC unroll 4
            for (int i = 0; i < count.value; ++i) store(to + i * channel_stride, values[i]);
          }
        }
      });
    });
    return {packed, layout.row_stride, layout.panel_stride};
  }

 private:
  Window window_;
  const float* images_;
  Index image_stride_;
  const float* image_ = nullptr;
  Range planned_{-1, -1};
  LoadPlan plan_;
};

// The windows of a 1x1 convolution are its input. That serves as it lies if its rows begin on cache
// lines, and spread evenly over the cache's sets.
bool is_packed_already(const Window& window, Range positions) {
  const auto is_identity = [](const Axis& axis) {
    return axis.taps == 1 && axis.stride == 1 && axis.padding == 0;
  };
  const Index size = window.input_size(), alignment = size & -size;
  return is_identity(window.down) && is_identity(window.across) && positions.end <= size &&
         kLineFloats <= alignment && alignment <= positions.size();
}

Index threads_for(const Convolution& c) {
  const Shape shape{c.outputs, c.images * c.window.output_size(), c.inputs * c.window.taps()};
  return fast::threads_for(product_work(shape), kProductGrain);
}

// A weight that is not finite shows in every position of its channel, so the first is checked.
bool multiply(const Convolution& c, const float* input, Matrix weight, const float* bias,
              float* output, Index deepest) {
  const Index taps = c.window.taps(), size = c.window.output_size(), threads = threads_for(c);
  const Index channels = even_block(c.inputs, deepest / taps);
  const Layout layout{kPanelWidth, (channels * taps + 1) * kPanelWidth};
  const ColumnBlocks blocks(c, std::min<Index>(cached_floats() / (channels * taps), 512));
  // With too few blocks to share evenly, the output channels are shared too.
  const Index even_parts =
      blocks.count() >= 6 * threads ? 1 : threads / std::gcd(blocks.count(), threads);
  const Index parts = std::min(even_parts, ceil_div(c.outputs, 8 * kTileRows));
  WorkQueue queue(blocks.count() * parts, threads);
  parallel(queue.tasks(), [&](Index task) {
    Packer packer(c.window, input, c.inputs);
    float* packed = workspace();
    queue.drain(task, [&](Index item) {
      const Index block = item % blocks.count();
      const Range rows = share(c.outputs, parts, item / blocks.count(), kTileRows);
      const Range positions = blocks.positions(block);
      const Index image = blocks.first_image(block) + positions.begin / size;
      const Output to{
          output + image * c.outputs * size, size, 1, 0, nullptr, bias, size, c.outputs * size};
      packer.select(blocks, block);
      for (Index first = 0; first < c.inputs; first += channels) {
        const Range some{first, std::min(first + channels, c.inputs)};
        const Panels windows =
            is_packed_already(c.window, positions)
                ? Panels{input + (image * c.inputs + first) * size + positions.begin, size,
                         kPanelWidth}
                : packer.pack(some, packed, layout);
        multiply_panels({rows.size(), positions.size(), some.size() * taps},
                        weight.at(rows.begin, first * taps), windows,
                        (first ? to.accumulating() : to).at(rows.begin, 0), positions.begin % size);
      }
    });
  });
  return are_finite(output, c.outputs, size);
}

bool forward(const Convolution& c, const float* input, const float* weight, const float* bias,
             float* output) {
  return multiply(c, input, {weight, c.inputs * c.window.taps(), 1}, bias, output, kBlockDepth);
}

bool input_gradient(const Convolution& c, const float* gradient, const float* weight,
                    float* result) {
  const Index taps = c.window.taps();
  const auto multiply_by = [&](Matrix filters) {
    return multiply(c.reversed(), gradient, filters, nullptr, result, kGradientDepth);
  };
  if (taps == 1) return multiply_by({weight, 1, c.inputs});
  const Tensor swapped = Tensor::empty({c.inputs, c.outputs, taps});
  float* to = swapped.mutable_data();
  parallel_ranges(c.inputs, c.outputs * taps, [&](Range inputs) {
    for (Index i = inputs.begin; i < inputs.end; ++i) {
      for (Index o = 0; o < c.outputs; ++o) {
        std::copy_n(weight + (o * c.inputs + i) * taps, taps, to + (i * c.outputs + o) * taps);
      }
    }
  });
  return multiply_by({to, c.outputs * taps, 1});
}

// Each element is the dot product of a row of the gradient with a row of the windows' matrix. With
// many channels, it pays to transpose the windows for outer products, which need no sums of lanes.
bool weight_gradient(const Convolution& c, const float* gradient, const float* input,
                     float* result) {
  constexpr Index kGradientRows = 24;
  const Index taps = c.window.taps(), depth = c.inputs * taps, threads = threads_for(c);
  const bool transposes = c.outputs >= 4 * kLanes && depth >= kPanelWidth;
  // oneDNN sums each image apart, which for small ones is shorter still.
  const Index deepest = kGradientDepth / (c.window.output_size() < kGradientDepth ? 2 : 1);
  const Index widest = transposes ? deepest : 48 * kLanes;
  const Layout layout{odd_lines(widest), kPanelWidth};
  const ColumnBlocks blocks(c, widest);
  // Threads share the input channels. With too few of those, each sums over its own positions.
  Index parts = ceil_div(c.inputs, std::max<Index>(cached_floats() / layout.row_stride / taps, 1));
  if (parts >= threads) parts = std::min(round_up(parts, threads), c.inputs);
  const Index layers = std::clamp<Index>(threads / parts, 1, blocks.count());
  const Index area = c.outputs * depth;
  const std::unique_ptr<float[]> partial_sums(new float[(layers - 1) * area]);

  parallel(parts * layers, [&](Index task) {
    const Index layer = task / parts;
    const Range channels = share(c.inputs, parts, task % parts);
    const Range own = share(blocks.count(), layers, layer);
    Packer windows(c.window, input, c.inputs);
    Packer gradients(Window::identity(c.window.output_size()), gradient, c.outputs);
    float* gradient_rows = workspace();
    float* window_rows = gradient_rows + kGradientRows * layout.row_stride;
    Output to{(layer ? &partial_sums[(layer - 1) * area] : result) + channels.begin * taps, depth};
    for (Index block = own.begin; block < own.end; ++block, to = to.accumulating()) {
      const Shape shape{0, channels.size() * taps, blocks.positions(block).size()};
      windows.select(blocks, block);
      gradients.select(blocks, block);
      windows.pack(channels, window_rows, layout);
      const Matrix columns{window_rows, 1, layout.row_stride};
      const Panels panels =
          transposes ? pack(shape, columns, workspace(Workspace::kOuter)) : Panels{};
      for (Index first = 0; first < c.outputs; first += kGradientRows) {
        const Range some{first, std::min(first + kGradientRows, c.outputs)};
        gradients.pack(some, gradient_rows, layout);
        const Matrix rows{gradient_rows, layout.row_stride, 1};
        if (transposes) {
          multiply_panels({some.size(), shape.columns, shape.depth}, rows, panels, to.at(first, 0));
        } else {
          multiply_dots({some.size(), shape.columns, round_up(shape.depth, kLanes)}, rows, columns,
                        to.at(first, 0));
        }
      }
    }
  });
  add_layers(result, partial_sums.get(), area, layers - 1);
  return are_finite(result, c.outputs, depth);
}

}  // namespace

const Method kDense{forward, input_gradient, weight_gradient};

bool suits_dense(const Convolution& c) {
  // Its vectors run along positions, and oneDNN's along channels.
  return c.images * c.window.output_size() >= 48;
}

}  // namespace torchkeel::fast
