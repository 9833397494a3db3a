// The address space for one kind of block, and the choice of where in it a new block goes.
#pragma once

#include <optional>
#include <vector>

#include "heap/block_map.h"
#include "heap/range_set.h"
#include "heap/system.h"

namespace torchkeel {

// Each stretch of address space ends in a fence, and all of it is readable: some kernels read a
// little past the end of a tensor, which malloc's padding forgives.
class Zone {
 public:
  Zone(System& system, Pool pool, std::size_t first_reservation);
  ~Zone();
  Zone(const Zone&) = delete;

  // A place for `size` bytes that no free block holds, reusing as much memory as possible.
  // `holes` are the pages of free blocks that have no memory behind them.
  std::optional<Range> place(std::size_t size, const RangeSet& holes);

  // The vacant huge pages that `range` touches; nothing if something is in its way.
  std::optional<std::vector<Range>> vacancies(Range range) const;

  void release_address_space();
  void check() const;

  const Pool pool;
  BlockMap map;

 private:
  std::vector<Address> promising_starts(std::size_t size) const;
  std::optional<Range> reserve(std::size_t size);

  System& system_;
  const std::size_t first_reservation_;
  std::size_t address_space_ = 0;
};

}  // namespace torchkeel
