#include "heap/slab.h"

#include <numeric>

#include "heap/poison.h"

namespace torchkeel {

Slab::Slab(Address base, std::uint8_t size_class, std::size_t shard)
    : range(Range::at(base, kSlabSize)),
      size_class(size_class),
      shard(shard),
      slots_(kSlabSize / slot_size()) {
  std::iota(slots_.begin(), slots_.end(), 1);
  poison(range);
}

Address Slab::take(std::size_t requested) {
  const std::size_t slot = first_free_;
  first_free_ = slots_[slot];
  slots_[slot] = static_cast<std::uint16_t>(kUsed | requested);
  ++used_;
  const Address address = range.begin + slot * slot_size();
  unpoison(Range::at(address, requested));
  return address;
}

std::size_t Slab::give_back(Address address) {
  const auto offset = static_cast<std::uint32_t>(address - range.begin);
  const auto size = static_cast<std::uint32_t>(slot_size());
  const std::size_t slot = offset / size;
  if (offset % size != 0 || slot >= slots_.size() || !(slots_[slot] & kUsed)) return 0;
  const std::size_t requested = slots_[slot] ^ kUsed;
  slots_[slot] = first_free_;
  first_free_ = static_cast<std::uint16_t>(slot);
  --used_;
  poison(Range::at(address, size));
  return requested;
}

std::vector<Allocation> Slab::allocations() const {
  std::vector<Allocation> found;
  for (std::size_t slot = 0; slot < slots_.size(); ++slot) {
    if (slots_[slot] & kUsed) {
      found.push_back({range.begin + slot * slot_size(), std::size_t{slots_[slot]} ^ kUsed});
    }
  }
  return found;
}

std::vector<Range> Slab::unused_ranges() const {
  std::vector<Range> ranges{range};
  for (const Allocation& live : allocations()) {
    ranges.back().end = live.address;
    if (ranges.back().empty()) ranges.pop_back();
    ranges.push_back({live.address + block_size(live.requested), range.end});
  }
  return ranges;
}

}  // namespace torchkeel
