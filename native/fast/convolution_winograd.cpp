// Winograd's F(2x2, 3x3), from Lavin and Gray's "Fast Algorithms for Convolutional Neural
// Networks". Each tile of 4x4 inputs and each filter become 16 values, and the sum over the
// channels is then 16 matrix products.
//
// Larger tiles would save more, but are several times less accurate than a direct sum. They also
// mix in inputs from outside an output's window, which this size doesn't.
#include <array>
#include <atomic>
#include <memory>

#include "fast/convolution.h"
#include "fast/gemm.h"
#include "fast/interleave.h"
#include "fast/tiles.h"
#include "fast/work_queue.h"
#include "fast/workspace.h"

namespace torchkeel::fast {
namespace {

constexpr Index kValues = 16, kTaps = 9;
constexpr Index kMostTiles = 16 * kTileRows;  // in a block
constexpr Index kMostChannels = 2048;
// The end of the outer workspace holds the positions of a block's tiles, interleaved.
constexpr Index kPatchFloats = 16 * kMostTiles * kLanes;

template <std::size_t Count>
using Vecs = std::array<Vec, Count>;

// The transforms along one axis.
constexpr auto kOfInputs = [](Vecs<4> d) {
  return Vecs<4>{d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]};
};
constexpr auto kOfWeights = [](Vecs<3> g) {
  const Vec ends = g[0] + g[2];
  return Vecs<4>{g[0], (ends + g[1]) * 0.5f, (ends - g[1]) * 0.5f, g[2]};
};
constexpr auto kToOutputs = [](Vecs<4> m) {
  return Vecs<2>{m[0] + (m[1] + m[2]), (m[1] - m[2]) - m[3]};
};
// The transposes of the last two, for the weights' gradient.
constexpr auto kOfGradients = [](Vecs<2> y) {
  return Vecs<4>{y[0], y[0] + y[1], y[0] - y[1], -y[1]};
};
constexpr auto kToWeights = [](Vecs<4> u) {
  const Vec middle = (u[1] + u[2]) * 0.5f;
  return Vecs<3>{u[0] + middle, (u[1] - u[2]) * 0.5f, middle + u[3]};
};

// Applies one of them along both axes of a square: `write(row, column, value)` gets the results.
template <std::size_t Side>
[[gnu::always_inline]] inline void transform(auto along_axis, auto read, auto write) {
  using Result = decltype(along_axis(Vecs<Side>()));
  std::array<Result, Side> columns;
#pragma GCC unroll 4
  for (std::size_t x = 0; x < Side; ++x) {
    Vecs<Side> column;
    for (std::size_t y = 0; y < Side; ++y) column[y] = read(y, x);
    columns[x] = along_axis(column);
  }
#pragma GCC unroll 4
  for (std::size_t y = 0; y < std::tuple_size_v<Result>; ++y) {
    Vecs<Side> row;
    for (std::size_t x = 0; x < Side; ++x) row[x] = columns[x][y];
    const Result results = along_axis(row);
    for (std::size_t x = 0; x < results.size(); ++x) write(y, x, results[x]);
  }
}

// 16 matrices with a column for each channel.
struct Values {
  float* data;
  Index row_stride, stride;

  Values(float* data, Index rows, Index channels)
      : data(data), row_stride(odd_lines(channels)), stride(odd_lines(rows * row_stride)) {}

  float* at(Index value, Index row = 0, Index channel = 0) const {
    return data + value * stride + row * row_stride + channel;
  }
};

Index tiles_across(const Convolution& c) { return ceil_div(c.window.across.output, 2); }
Index tiles_in_image(const Convolution& c) {
  return ceil_div(c.window.down.output, 2) * tiles_across(c);
}
Index tile_count(const Convolution& c) { return c.images * tiles_in_image(c); }

// Cuts a range of tiles into rectangles, and calls `visit(image, outputs, first)` for each, where
// `first` counts from the start of the range.
void for_each_rectangle(const Convolution& c, Range tiles, auto visit) {
  const Index across = tiles_across(c), in_image = tiles_in_image(c);
  for (Index tile = tiles.begin; tile < tiles.end;) {
    const Index position = tile % in_image, row = position / across, column = position % across;
    const Index left = std::min(tiles.end - tile, in_image - position);
    const Index width = std::min(left, across - column),
                height = width == across ? left / across : 1;
    visit(tile / in_image,
          Rectangle{{2 * row, 2 * (row + height)}, {2 * column, 2 * (column + width)}},
          tile - tiles.begin);
    tile += width * height;
  }
}

// Calls `visit(offset, tile)` for each tile of some outputs, in a patch with rows of `pitch`.
void for_each_tile(Rectangle outputs, Index pitch, Index tile, auto visit) {
  for (Index y = 0; y < outputs.rows.size(); y += 2) {
    for (Index x = 0; x < outputs.columns.size(); x += 2) visit(y * pitch + x, tile++);
  }
}

Vec* patch_space() {
  return reinterpret_cast<Vec*>(workspace(Workspace::kOuter) + kWorkspaceFloats - kPatchFloats);
}

// Reads inputs (with a side of 4) or gradients of outputs (2), and transforms them.
template <std::size_t Side>
void read_tiles(const Convolution& c, const float* images, Range channels, Range tiles, Values to) {
  constexpr bool kIsInput = Side == 4;
  const auto& [down, across] = c.window;
  const Index height = kIsInput ? down.input : down.output,
              width = kIsInput ? across.input : across.output;
  const Index size = height * width, image_size = (kIsInput ? c.inputs : c.outputs) * size;
  const auto windows = [](Range outputs, const Axis& axis) {
    return kIsInput ? Range{outputs.begin - axis.padding, outputs.end + 2 - axis.padding} : outputs;
  };
  Vec* patch = patch_space();
  for_each_rectangle(c, tiles, [&](Index image, Rectangle outputs, Index first) {
    const Rectangle area{windows(outputs.rows, down), windows(outputs.columns, across)};
    const Index pitch = area.columns.size();
    for (Index channel = channels.begin; channel < channels.end; channel += kLanes) {
      interleave({images + image * image_size + channel * size, channels.end - channel, size,
                  height, width},
                 area, patch, kLanes * size);
      for_each_tile(outputs, pitch, first, [=](Index offset, Index tile) {
        const auto read = [=](Index y, Index x) { return patch[offset + y * pitch + x]; };
        const auto write = [=](Index y, Index x, Vec value) {
          store(to.at(4 * y + x, tile, channel - channels.begin), value);
        };
        if constexpr (kIsInput) {
          transform<4>(kOfInputs, read, write);
        } else {
          transform<2>(kOfGradients, read, write);
        }
      });
    }
  });
}

// Returns whether all are finite.
bool write_tiles(const Convolution& c, Values from, Range channels, Range tiles, const float* bias,
                 float* images) {
  const Index size = c.window.output_size();
  Vec* patch = patch_space();
  FiniteCheck check;
  for_each_rectangle(c, tiles, [&](Index image, Rectangle outputs, Index first) {
    const Index pitch = outputs.columns.size();
    for (Index channel = channels.begin; channel < channels.end; channel += kLanes) {
      const Mask lanes = first_lanes(channels.end - channel);
      const Vec biases = bias ? load(bias + channel, lanes) : Vec{};
      for_each_tile(outputs, pitch, first, [=, &check](Index offset, Index tile) {
        Vec sum{};
        transform<4>(
            kToOutputs,
            [=](Index y, Index x) {
              return load(from.at(4 * y + x, tile, channel - channels.begin));
            },
            [&](Index y, Index x, Vec value) {
              sum += patch[offset + y * pitch + x] = value + biases;
            });
        check.add(keep(sum, lanes));
      });
      deinterleave(patch, outputs,
                   {images + (image * c.outputs + channel) * size, channels.end - channel, size,
                    c.window.down.output, c.window.across.output},
                   kLanes * size);
    }
  });
  return check.passed();
}

// The filters as they lie in memory. The input's gradient reads them transposed and flipped.
struct Weights {
  const float* data;
  Index input_stride, output_stride;
  bool is_flipped;
};

// The transformed filters of some output channels: 16 matrices, in panels.
struct Filters {
  float* data;
  Index panel_stride, stride;

  Filters(float* data, Index inputs, Index outputs)
      : data(data),
        panel_stride((inputs | 1) * kPanelWidth),
        stride(odd_lines(ceil_div(outputs, kPanelWidth) * panel_stride)) {}

  float* at(Index value, Index input, Index output) const {
    return data + value * stride + output / kPanelWidth * panel_stride + input * kPanelWidth +
           output % kPanelWidth;
  }
};

void transform_weights(Weights from, Range inputs, Range outputs, Filters to) {
  constexpr Index kTogether = 32;
  const Index together = from.input_stride == kTaps ? kTogether : 1;
  Vec taps[kTogether * kTaps];
  for (Index first = inputs.begin; first < inputs.end; first += kTogether) {
    for (Index output = outputs.begin; output < outputs.end; output += kLanes) {
      const Index count = std::min(kTogether, inputs.end - first);
      for (Index i = 0; i < count; i += together) {
        const Index width = std::min(together, count) * kTaps;
        interleave({from.data + (first + i) * from.input_stride + output * from.output_stride,
                    outputs.end - output, from.output_stride, 1, width},
                   {{0, 1}, {0, width}}, taps + i * kTaps, kLanes * from.output_stride);
      }
      const Index step = from.is_flipped ? -1 : 1;
      for (Index i = 0; i < count; ++i) {
        const Vec* centre = taps + i * kTaps + kTaps / 2;
        float* filter = to.at(0, first + i, output - outputs.begin);
        transform<3>(
            kOfWeights, [=](Index y, Index x) { return centre[(3 * y + x - kTaps / 2) * step]; },
            [=](Index y, Index x, Vec value) { store(filter + (4 * y + x) * to.stride, value); });
      }
    }
  }
}

// Many tiles pay for reading the filters. No workspace overflows with these.
Index tiles_in_block(Index channels) {
  const Index room = (kWorkspaceFloats - kPatchFloats) / kValues - 2 * kLineFloats;
  return std::min(kMostTiles, room / odd_lines(channels)) / kTileRows * kTileRows;
}

// `filters` begins at the first of the output `channels`.
bool convolve_tiles(const Convolution& c, const float* input, Filters filters, Range channels,
                    Range tiles, const float* bias, float* output, Index deepest) {
  const Index depth = even_block(c.inputs, deepest);
  const Values inputs(workspace(), tiles.size(), c.inputs);
  const Values sums(workspace(Workspace::kOuter), tiles.size(), channels.size());
  read_tiles<4>(c, input, {0, c.inputs}, tiles, inputs);
  for (Index value = 0; value < kValues; ++value) {
    for (Index k = 0; k < c.inputs; k += depth) {
      multiply_panels(
          {tiles.size(), round_up(channels.size(), kLanes), std::min(depth, c.inputs - k)},
          {inputs.at(value, 0, k), inputs.row_stride, 1},
          {filters.at(value, k, 0), kPanelWidth, filters.panel_stride},
          {sums.at(value), sums.row_stride, 1, k ? 1.0f : 0.0f});
    }
  }
  return write_tiles(c, sums, channels, tiles, bias, output);
}

Index threads_for(const Convolution& c) {
  return fast::threads_for(kValues * tile_count(c) * c.inputs * c.outputs, kProductGrain);
}

// The filters are transformed for some output channels at a time, in no more memory than oneDNN
// takes for its copies of the operands.
bool convolve(const Convolution& c, const float* input, Weights weights, const float* bias,
              float* output, Index deepest) {
  const Index copies =
      kTaps * c.inputs * c.outputs +
      c.images * (c.inputs * c.window.input_size() + c.outputs * c.window.output_size());
  const Index room = std::min<Index>(copies, 1 << 20) / kValues / c.inputs;
  const Index widest = std::clamp<Index>(room / kPanelWidth * kPanelWidth, kPanelWidth, 512);
  const Index width = even_block(c.outputs, widest, kPanelWidth);
  const Tensor space = Tensor::empty({kValues * Filters(nullptr, c.inputs, width).stride});
  const Filters filters(space.mutable_data(), c.inputs, width);
  const Index threads = threads_for(c), tiles = tile_count(c);
  const Index fewest = ceil_div(tiles, tiles_in_block(std::max(c.inputs, width)));
  const Index blocks =
      std::max(fewest, std::min(round_up(fewest, threads), tiles / (4 * kTileRows)));
  // With too few blocks for all threads, the output channels are shared too.
  const Index parts = ceil_div(threads, blocks);
  std::atomic<bool> is_finite = true;
  for (Index first = 0; first < c.outputs && is_finite; first += width) {
    const Range outputs{first, std::min(first + width, c.outputs)};
    parallel(threads, [&](Index task) {
      transform_weights(weights, share(c.inputs, threads, task), outputs, filters);
    });
    WorkQueue(blocks * parts, threads).run([&](Index item) {
      const Range own = share(outputs.size(), parts, item % parts, kPanelWidth);
      Filters own_filters = filters;
      own_filters.data = filters.at(0, 0, own.begin);
      if (own.size() > 0 &&
          !convolve_tiles(c, input, own_filters, {first + own.begin, first + own.end},
                          share(tiles, blocks, item / parts, kTileRows), bias, output, deepest)) {
        is_finite = false;
      }
    });
  }
  return is_finite;
}

bool forward(const Convolution& c, const float* input, const float* weight, const float* bias,
             float* output) {
  return convolve(c, input, {weight, kTaps, c.inputs * kTaps, false}, bias, output, kBlockDepth);
}

bool input_gradient(const Convolution& c, const float* gradient, const float* weight,
                    float* result) {
  Convolution flipped = c.reversed();
  for (Axis* axis : {&flipped.window.down, &flipped.window.across})
    axis->padding += 2, axis->dilation = 1;
  return convolve(flipped, gradient, {weight, c.inputs * kTaps, kTaps, true}, nullptr, result,
                  kGradientDepth / 2);
}

// Sums the gradient of some filters over some tiles, in the outer workspace.
void correlate_tiles(const Convolution& c, const float* gradient, const float* input, Range inputs,
                     Range outputs, Range tiles, float* result) {
  const Index block = even_block(tiles.size(), kMostTiles);
  const Values from(workspace(), block, inputs.size());
  const Values gradients(from.at(kValues), block, outputs.size());
  const Values sums(workspace(Workspace::kOuter), inputs.size(), outputs.size());
  for (Index first = tiles.begin; first < tiles.end; first += block) {
    const Range some{first, std::min(first + block, tiles.end)};
    read_tiles<4>(c, input, inputs, some, from);
    read_tiles<2>(c, gradient, outputs, some, gradients);
    for (Index value = 0; value < kValues; ++value) {
      multiply_panels({inputs.size(), round_up(outputs.size(), kLanes), some.size()},
                      {from.at(value), 1, from.row_stride},
                      {gradients.at(value), gradients.row_stride, kPanelWidth},
                      {sums.at(value), sums.row_stride, 1, first > tiles.begin ? 1.0f : 0.0f});
    }
  }
  Vec* taps = patch_space();
  const Index width = inputs.size() * kTaps, stride = c.inputs * kTaps;
  for (Index output = 0; output < outputs.size(); output += kLanes) {
    for (Index i = 0; i < inputs.size(); ++i) {
      transform<4>(
          kToWeights, [=](Index y, Index x) { return load(sums.at(4 * y + x, i, output)); },
          [=](Index y, Index x, Vec value) { taps[i * kTaps + 3 * y + x] = value; });
    }
    float* filters = result + (outputs.begin + output) * stride + inputs.begin * kTaps;
    deinterleave(taps, {{0, 1}, {0, width}}, {filters, outputs.size() - output, stride, 1, width},
                 kLanes * stride);
  }
}

// Threads share blocks of the filters. With too few of those, each sums over its own tiles.
bool weight_gradient(const Convolution& c, const float* gradient, const float* input,
                     float* result) {
  constexpr Index kSide = 128;  // of a block, whose sums fill half of a workspace
  const Index down = ceil_div(c.inputs, kSide), across = ceil_div(c.outputs, kSide);
  const Index blocks = down * across, area = c.inputs * c.outputs * kTaps, tiles = tile_count(c);
  const Index layers = std::clamp<Index>(threads_for(c) / blocks, 1, ceil_div(tiles, kMostTiles));
  const std::unique_ptr<float[]> partial_sums(new float[(layers - 1) * area]);
  parallel(blocks * layers, [&](Index task) {
    const Index layer = task / blocks;
    correlate_tiles(c, gradient, input, share(c.inputs, down, task % down, kLanes),
                    share(c.outputs, across, task / down % across, kLanes),
                    share(tiles, layers, layer),
                    layer ? &partial_sums[(layer - 1) * area] : result);
  });
  add_layers(result, partial_sums.get(), area, layers - 1);
  return are_finite(result, area);
}

// A masked convolution relies on a weight of zero to hide its input exactly, which sums of
// neighbouring inputs wouldn't.
bool has_masked_tap(const Convolution& c, const float* weight) {
  for (Index tap = 0; tap < kTaps; ++tap) {
    Index input = 0;
    while (input < c.inputs && weight[input * kTaps + tap] == 0) ++input;
    if (input == c.inputs) return true;
  }
  return false;
}

}  // namespace

const Method kWinograd{forward, input_gradient, weight_gradient};

bool suits_winograd(const Convolution& c, const float* weight) {
  const auto is_plain = [](const Axis& axis) {
    return axis.taps == 3 && axis.stride == 1 && axis.dilation == 1 && axis.padding <= 2 &&
           axis.input >= 4;
  };
  // Few tiles don't pay for transforming the filters, nor few channels for transforming the tiles.
  return is_plain(c.window.down) && is_plain(c.window.across) && tile_count(c) >= 48 &&
         c.inputs * c.outputs >= kLanes * (c.inputs + c.outputs) &&
         std::max(c.inputs, c.outputs) <= kMostChannels && !has_masked_tap(c, weight);
}

}  // namespace torchkeel::fast
