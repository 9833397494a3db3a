#pragma once

#include <map>
#include <vector>

#include "heap/types.h"

namespace torchkeel {

// A set of addresses, kept as disjoint ranges.
class RangeSet {
 public:
  void add(Range range);
  void remove(Range range);

  // The parts of `range` that are in the set, and those that are not.
  std::vector<Range> present_in(Range range) const;
  std::vector<Range> absent_from(Range range) const;

  std::size_t size() const { return size_; }
  std::size_t size_in(Range range) const;

 private:
  std::map<Address, Address> ends_;  // by begin
  std::size_t size_ = 0;
};

std::size_t total_size(const std::vector<Range>& ranges);

}  // namespace torchkeel
