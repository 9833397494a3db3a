// One share of the slabs, with its own lock. Threads are spread over the shards.
#pragma once

#include <list>

#include "heap/mutex.h"
#include "heap/page_arena.h"
#include "heap/slab_directory.h"

namespace torchkeel {

// Every method needs `mutex`. Those that take the arena need the arena's lock too.
class alignas(64) Shard {
 public:
  Shard(std::size_t index, SlabDirectory& directory) : index(index), directory_(directory) {}

  // 0 if the shard must be restocked first.
  Address take(std::size_t requested);
  Refusal restock(PageArena& arena, std::size_t requested, Effort effort);

  // As Slab::give_back. One empty slab of each class is kept; a second becomes surplus.
  std::size_t give_back(Slab& slab, Address address);
  bool has_surplus() const { return !surplus_.empty(); }
  void return_surplus(PageArena& arena);

  void return_empty_slabs(PageArena& arena);
  void release_holes(PageArena& arena);
  std::vector<Allocation> allocations() const;

  const std::size_t index;
  Mutex mutex;

 private:
  using Slabs = std::list<Slab>;

  SlabDirectory& directory_;
  // Per class, the slabs that have room. Only the last of them can be empty.
  std::array<Slabs, kSizeClasses.size()> open_;
  Slabs full_;
  Slabs surplus_;
};

}  // namespace torchkeel
