// Blocks on the kernel's huge pages.
//
// When no free block fits, the new block's pages are moved in from idle ones before any are asked
// of the kernel. So fragmentation costs address space, not memory, and a move costs no page fault.
#pragma once

#include <array>

#include "heap/arena.h"
#include "heap/parked_blocks.h"
#include "heap/range_set.h"
#include "heap/zone.h"

namespace torchkeel {

class PageArena final : public Arena {
 public:
  PageArena(System& system, Accounts& accounts);

  Grant allocate(std::size_t requested, Effort effort) override;
  BlockMap::Block* find(Address address) override;
  void free(BlockMap::Block& block) override;
  void settle() override { parked_.free_all(); }

  // Slabs have a zone of their own, where their one size keeps them aligned to it.
  Grant allocate_slab(std::size_t size, Effort effort);
  void free_slab(Range slab);
  void punch_slab(Range unused);
  Refusal refill_slab(Range slab, Effort effort);

  std::size_t idle_bytes() const override;
  void release_idle(std::size_t bytes) override;
  void release_holes() override;
  void release_address_space() override;

  void before_fork() override;
  void after_fork_in_parent() override;
  void after_fork_in_child() override;

  std::vector<Segment> segments() const override;
  std::vector<Allocation> allocations() const override;
  void check() const override;

 private:
  struct IdlePages {
    Zone* zone;
    Range range;
  };

  Grant allocate_in(Zone& zone, std::size_t requested, Effort effort);
  std::optional<Range> best_fit(Zone& zone, std::size_t size);
  Refusal back(Zone& zone, Range block, std::vector<Range> missing, Effort effort);
  bool commit(const std::vector<Range>& missing);
  void move_in(const IdlePages& donor, Zone& zone, std::vector<Range>& missing);
  void take_fresh(Zone& zone, Range pages, Range wanted);
  void refill(Zone& zone, Range pages);
  void punch(Zone& zone, Range unused);

  std::vector<IdlePages> find_idle(std::size_t bytes, Range spared = {});
  void release(const IdlePages& idle);
  void vacate(const IdlePages& idle);

  Zone& slab_zone() { return zones_[0]; }
  Zone& zone_for(Pool pool) { return zones_[pool == Pool::small ? 1 : 2]; }

  System& system_;
  Accounts& accounts_;
  const std::size_t base_page_;
  std::array<Zone, 3> zones_;
  ParkedBlocks parked_{zone_for(Pool::small).map};
  std::size_t slab_bytes_ = 0;
  RangeSet holes_;     // base pages, within committed huge pages, that were given back
  RangeSet moved_in_;  // huge pages that each may cost the kernel a mapping of their own
  std::vector<IdlePages> wiped_on_fork_;
};

}  // namespace torchkeel
