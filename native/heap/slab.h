// Tensors of up to 8 KiB live in slabs: 64 KiB that are cut into slots of one size.
#pragma once

#include <array>
#include <list>
#include <vector>

#include "heap/types.h"

namespace torchkeel {

inline constexpr std::size_t kSlabSize = 64 * KiB;
inline constexpr std::size_t kMaxSlotSize = 8 * KiB;

// Sizes that fit equally often in a slab share a class, so a slot wastes nothing that the slab
// could have used. A class is named by its slot size, in units of the alignment.
inline constexpr auto kSizeClasses = [] {
  std::array<std::uint8_t, kMaxSlotSize / kAlignment + 1> classes{};
  constexpr std::size_t units_per_slab = kSlabSize / kAlignment;
  for (std::size_t units = 1; units < classes.size(); ++units) {
    classes[units] = static_cast<std::uint8_t>(units_per_slab / (units_per_slab / units));
  }
  return classes;
}();

constexpr std::uint8_t size_class(std::size_t requested) {
  return kSizeClasses[block_size(requested) / kAlignment];
}

class Slab {
 public:
  Slab(Address base, std::uint8_t size_class, std::size_t shard);

  Address take(std::size_t requested);
  // The size that was requested for the slot at `address`, or 0 if none is in use there.
  std::size_t give_back(Address address);

  bool empty() const { return used_ == 0; }
  bool full() const { return used_ == slots_.size(); }
  std::vector<Allocation> allocations() const;
  std::vector<Range> unused_ranges() const;

  const Range range;
  const std::uint8_t size_class;
  const std::size_t shard;
  bool has_holes = false;  // and so must be refilled before a slot is taken
  std::list<Slab>::iterator position;

 private:
  static constexpr std::uint16_t kUsed = 0x8000;

  std::size_t slot_size() const { return size_class * kAlignment; }

  // For each slot: kUsed and the requested size, or the index of the next free slot.
  std::vector<std::uint16_t> slots_;
  std::uint16_t first_free_ = 0;
  std::uint16_t used_ = 0;
};

}  // namespace torchkeel
