#pragma once

#include "fast/simd.h"

namespace torchkeel::fast {

// Rows of memory that a kernel will read next. It fetches a few lines at a time, while it is busy
// with arithmetic.
class Prefetch {
 public:
  Prefetch() = default;

  // All is fetched after so many `steps`.
  Prefetch(const float* first, Index rows, Index length, Index stride, Index steps)
      : row_(first),
        rows_(length > 0 ? rows : 0),
        length_(length),
        stride_(stride),
        lines_(std::min(ceil_div(rows_ * ceil_div(length, kLineFloats), steps), kMostLines)) {}

  void advance() {
    for (Index line = 0; line < lines_ && rows_ > 0; ++line) {
      __builtin_prefetch(row_ + offset_, 0, 2);
      if ((offset_ += kLineFloats) >= length_) offset_ = 0, row_ += stride_, --rows_;
    }
  }

 private:
  static constexpr Index kMostLines = 64;  // more would only queue

  const float* row_ = nullptr;
  Index rows_ = 0, length_ = 0, stride_ = 0;
  Index lines_ = 0, offset_ = 0;
};

}  // namespace torchkeel::fast
