#include "fast/interleave.h"

#include <type_traits>

namespace torchkeel::fast {
namespace {

Range within(Range range, Index size) {
  const Index begin = std::max<Index>(range.begin, 0);
  return {begin, std::max(begin, std::min(range.end, size))};
}

// Walks over those vectors of an area that lie inside the planes.
struct Cursor {
  Index index, column;
  Index width, gap;  // inside the planes, and between two rows

  // Calls `visit(lane, index)` for the next `count`, at most kLanes.
  [[gnu::always_inline]] void take(Index count, auto visit) {
    if (count == kLanes && (column + kLanes < width || gap == 0)) {
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) visit(i, index + i);
      index += kLanes, column += kLanes;
      return;
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      if (i >= count) break;
      visit(i, index++);
      if (++column == width) column = 0, index += gap;
    }
  }

  void go_back(Index count) {
    for (index -= count, column -= count; column < 0; column += width) index -= gap;
  }
};

// Calls `visit(offset, count, cursor)` for runs of kLanes positions of a plane, or fewer if there
// are no more. Runs go on across the ends of whole rows, and the last overlaps the one before.
[[gnu::always_inline]] inline void for_each_square(Rectangle area, Index height, Index width,
                                                   auto visit) {
  const Range rows = within(area.rows, height), columns = within(area.columns, width);
  if (columns.size() == 0) return;
  const Index pitch = area.columns.size(), joined = columns.size() == width ? rows.size() : 1;
  const Index length = joined * columns.size();
  for (Index row = rows.begin; row < rows.end; row += joined) {
    Cursor cursor{(row - area.rows.begin) * pitch + columns.begin - area.columns.begin, 0,
                  columns.size(), pitch - columns.size()};
    const Index first = row * width + columns.begin;
    if (length < kLanes) {
      visit(first, length, cursor);
      continue;
    }
    for (Index done = 0; done < length; done += kLanes) {
      if (const Index excess = done + kLanes - length; excess > 0) {
        cursor.go_back(excess);
        done -= excess;
      }
      visit(first + done, std::integral_constant<Index, kLanes>(), cursor);
    }
  }
}

void clear_outside(Rectangle area, Index height, Index width, Vec* to) {
  Vec zero{};
  asm("" : "+v"(zero));  // or each of these few stores becomes a call of memset
  const Index pitch = area.columns.size();
  const Index left = std::clamp<Index>(-area.columns.begin, 0, pitch);
  const Index right = std::clamp<Index>(width - area.columns.begin, left, pitch);
  for (Index row = area.rows.begin; row < area.rows.end; ++row, to += pitch) {
    const bool is_inside = 0 <= row && row < height;
    for (Index i = 0; i < left; ++i) to[i] = zero;
    for (Index i = is_inside ? right : left; i < pitch; ++i) to[i] = zero;
  }
}

}  // namespace

void interleave(Planes<const float> from, Rectangle area, Vec* to, Index ahead) {
  clear_outside(area, from.height, from.width, to);
  const auto move = [=](Index offset, auto count, Cursor& cursor) __attribute__((always_inline)) {
    const float* plane = from.first + offset;
    Vec square[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      square[i] = count == kLanes ? load(plane) : load(plane, first_lanes(count));
      __builtin_prefetch(plane + ahead, 0, 2);
      if (i + 1 < from.count) plane += from.stride;
    }
    transpose(square);
    cursor.take(count, [&](int lane, Index index) { to[index] = square[lane]; });
  };
  for_each_square(area, from.height, from.width, move);
}

void deinterleave(const Vec* from, Rectangle area, Planes<float> to, Index ahead) {
  const auto move = [=](Index offset, auto count, Cursor& cursor) __attribute__((always_inline)) {
    Vec square[kLanes] = {};
    cursor.take(count, [&](int lane, Index index) { square[lane] = from[index]; });
    transpose(square);
    float* plane = to.first + offset;
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i, plane += to.stride) {
      if (i >= to.count) break;
      count == kLanes ? store(plane, square[i]) : store(plane, square[i], first_lanes(count));
      __builtin_prefetch(plane + ahead, 1, 2);
    }
  };
  for_each_square(area, to.height, to.width, move);
}

}  // namespace torchkeel::fast
