#include "heap/shard.h"

namespace torchkeel {

Address Shard::take(std::size_t requested) {
  Slabs& open = open_[size_class(requested)];
  if (open.empty() || open.front().has_holes) return 0;
  Slab& slab = open.front();
  const Address address = slab.take(requested);
  if (slab.full()) full_.splice(full_.end(), open, slab.position);
  return address;
}

Refusal Shard::restock(PageArena& arena, std::size_t requested, Effort effort) {
  Slabs& open = open_[size_class(requested)];
  if (!open.empty()) {
    const Refusal refusal = arena.refill_slab(open.front().range, effort);
    open.front().has_holes = refusal != Refusal::none;
    return refusal;
  }
  const Grant grant = arena.allocate_slab(kSlabSize, effort);
  if (!grant) return grant.refusal;
  try {
    Slabs fresh;
    Slab& slab = fresh.emplace_back(grant.address, size_class(requested), index);
    slab.position = fresh.begin();
    directory_.set(grant.address, &slab);
    open.splice(open.end(), fresh);
  } catch (const std::bad_alloc&) {
    arena.free_slab(Range::at(grant.address, kSlabSize));
    throw;
  }
  return Refusal::none;
}

std::size_t Shard::give_back(Slab& slab, Address address) {
  Slabs& open = open_[slab.size_class];
  const bool was_full = slab.full();
  const std::size_t requested = slab.give_back(address);
  if (requested == 0) return 0;
  if (was_full) open.splice(open.begin(), full_, slab.position);
  if (slab.empty() && &slab != &open.back()) {
    Slabs& home = open.back().empty() ? surplus_ : open;
    home.splice(home.end(), open, slab.position);
  }
  return requested;
}

[[gnu::noinline]] void Shard::return_surplus(PageArena& arena) {
  for (const Slab& slab : surplus_) {
    directory_.set(slab.range.begin, nullptr);
    arena.free_slab(slab.range);
  }
  surplus_.clear();
}

void Shard::return_empty_slabs(PageArena& arena) {
  for (Slabs& open : open_) {
    if (!open.empty() && open.back().empty()) {
      surplus_.splice(surplus_.end(), open, open.back().position);
    }
  }
  return_surplus(arena);
}

void Shard::release_holes(PageArena& arena) {
  for (Slabs& open : open_) {
    for (Slab& slab : open) {
      slab.has_holes = true;
      for (const Range unused : slab.unused_ranges()) arena.punch_slab(unused);
    }
  }
}

std::vector<Allocation> Shard::allocations() const {
  std::vector<Allocation> found;
  const auto collect = [&](const Slabs& slabs) {
    for (const Slab& slab : slabs) std::ranges::copy(slab.allocations(), std::back_inserter(found));
  };
  std::ranges::for_each(open_, collect);
  collect(full_);
  return found;
}

}  // namespace torchkeel
