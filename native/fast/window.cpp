#include "fast/window.h"

#include <utility>

namespace torchkeel::fast {
namespace {

// The lanes of a vector that lie in one row of the output.
struct Run {
  Index first_lane, end_lane;
  Index image_offset;
  Index row;
  Index column;  // that lane 0 would have
};

std::uint32_t bits(Index first, Index end) { return (1ull << end) - (1ull << first); }

// It has no lanes if the tap falls on padding in all of them.
Load plan_load(const Window& window, const Run& run, Index tap_row, Index tap_column) {
  const auto& [down, across] = window;
  const Index row = run.row * down.stride - down.padding + tap_row * down.dilation;
  if (row < 0 || row >= down.input) return {};

  const Index x = run.column * across.stride - across.padding + tap_column * across.dilation;
  const Index halve = across.stride - 1;
  const Index first = std::max(run.first_lane, (halve - x) >> halve);
  const Index end = std::min(run.end_lane, ((across.input - 1 - x) >> halve) + 1);
  if (first >= end) return {};

  const std::uint32_t lanes = bits(first, end),
                      source = halve ? bits(2 * first, 2 * end - 1) : lanes;
  return {static_cast<std::int32_t>(run.image_offset + row * across.input + x), Mask(lanes),
          Mask(source & first_lanes(kLanes)), Mask(source >> kLanes), false};
}

}  // namespace

bool Window::is_supported() const {
  const auto is_near = [](const Axis& axis) {  // so that no offset overflows
    return axis.padding <= axis.taps * axis.dilation && axis.dilation <= axis.input;
  };
  return down.stride <= 2 && across.stride <= 2 && taps() <= kMostTaps && is_near(down) &&
         is_near(across);
}

void LoadPlan::build(const Window& window, Range positions, Index image_stride) {
  const Index width = window.across.output;
  Index image_offset = positions.begin / window.output_size() * image_stride;
  Index row = positions.begin % window.output_size() / width, column = positions.begin % width;
  loads_.clear();
  for (Index position = positions.begin; position < positions.end; position += kLanes) {
    Run runs[kLanes];
    int count = 0;
    const Index lanes = std::min<Index>(kLanes, positions.end - position);
    for (Index lane = 0; lane < lanes;) {
      const Index length = std::min(lanes - lane, width - column);
      runs[count++] = {lane, lane + length, image_offset, row, column - lane};
      lane += length;
      if ((column += length) == width) column = 0, ++row;
      if (row == window.down.output) row = 0, image_offset += image_stride;
    }
    for (Index i = 0; i < window.down.taps; ++i) {
      for (Index j = 0; j < window.across.taps; ++j) {
        Load pending{};
        for (int r = 0; r < count; ++r) {
          const Load part = plan_load(window, runs[r], i, j);
          if (!part.lanes) continue;
          if (pending.lanes && pending.offset != part.offset)
            loads_.push_back(std::exchange(pending, {}));
          pending.offset = part.offset;
          pending.lanes |= part.lanes;
          pending.first_source |= part.first_source;
          pending.second_source |= part.second_source;
        }
        pending.is_last = true;
        loads_.push_back(pending);
      }
    }
  }
}

}  // namespace torchkeel::fast
