#include "heap/range_set.h"

namespace torchkeel {

void RangeSet::add(Range range) {
  for (const Range gap : absent_from(range)) {
    const auto added = ends_.emplace(gap.begin, gap.end).first;
    size_ += gap.size();
    if (const auto next = std::next(added); next != ends_.end() && next->first == gap.end) {
      added->second = next->second;
      ends_.erase(next);
    }
    if (added != ends_.begin() && std::prev(added)->second == gap.begin) {
      std::prev(added)->second = added->second;
      ends_.erase(added);
    }
  }
}

void RangeSet::remove(Range range) {
  for (const Range part : present_in(range)) {
    const auto whole = std::prev(ends_.upper_bound(part.begin));
    if (part.end < whole->second) ends_.emplace(part.end, whole->second);
    if (whole->first < part.begin) {
      whole->second = part.begin;
    } else {
      ends_.erase(whole);
    }
    size_ -= part.size();
  }
}

std::vector<Range> RangeSet::present_in(Range range) const {
  std::vector<Range> parts;
  auto entry = ends_.upper_bound(range.begin);
  if (entry != ends_.begin()) --entry;
  for (; entry != ends_.end() && entry->first < range.end; ++entry) {
    const Range part = range.within({entry->first, entry->second});
    if (!part.empty()) parts.push_back(part);
  }
  return parts;
}

std::vector<Range> RangeSet::absent_from(Range range) const {
  std::vector<Range> gaps;
  for (const Range part : present_in(range)) {
    if (range.begin < part.begin) gaps.push_back({range.begin, part.begin});
    range.begin = part.end;
  }
  if (!range.empty()) gaps.push_back(range);
  return gaps;
}

std::size_t RangeSet::size_in(Range range) const { return total_size(present_in(range)); }

std::size_t total_size(const std::vector<Range>& ranges) {
  std::size_t total = 0;
  for (const Range range : ranges) total += range.size();
  return total;
}

}  // namespace torchkeel
