#pragma once

#include <array>

#include "heap/system.h"

namespace torchkeel {

// The least that a level has been over a sliding window: for a cache, the part that lay idle.
//
// Unlike a timestamp on each block, this isn't fooled by a trickle of requests that keeps touching
// one end of a large free block.
class LowWater {
 public:
  void observe(std::size_t level) { current_ = std::min(current_, level); }

  // The least level over the last `window` or a quarter more, after what earlier calls returned.
  std::size_t collect(std::size_t level, Clock::time_point now, Clock::duration window) {
    observe(level);
    if (now - quarter_began_ < window / kQuarters) return 0;
    quarter_began_ = now;
    quarters_[oldest_] = current_;
    oldest_ = (oldest_ + 1) % kQuarters;
    const std::size_t least = std::ranges::min(quarters_);
    for (std::size_t& quarter : quarters_) quarter -= least;
    current_ = level - least;
    return least;
  }

 private:
  static constexpr int kQuarters = 4;

  std::array<std::size_t, kQuarters> quarters_{};
  std::size_t oldest_ = 0;
  std::size_t current_ = 0;
  Clock::time_point quarter_began_{};
};

}  // namespace torchkeel
