#include "heap/page_arena.h"

#include <utility>

#include "heap/poison.h"

namespace torchkeel {
namespace {

// A quarter of the mappings that a process may have by default (vm.max_map_count is 65530).
constexpr std::size_t kMaxMovedBytes = 16384 * kHugePage;

}  // namespace

PageArena::PageArena(System& system, Accounts& accounts)
    : system_(system),
      accounts_(accounts),
      base_page_(system.base_page_size()),
      zones_{{{system, Pool::small, 64 * MiB},
              {system, Pool::small, 64 * MiB},
              {system, Pool::large, GiB}}} {}

Grant PageArena::allocate(std::size_t requested, Effort effort) {
  BlockMap::Block* block = parked_.take(block_size(requested));
  if (!block) return allocate_in(zone_for(pool_for(requested)), requested, effort);
  block->requested = requested;
  unpoison(block->range);
  return block->range.begin;
}

BlockMap::Block* PageArena::find(Address address) {
  BlockMap::Block* small = zone_for(Pool::small).map.live_at(address);
  return small ? small : zone_for(Pool::large).map.live_at(address);
}

void PageArena::free(BlockMap::Block& block) {
  poison(block.range);
  if (pool_for(block.requested) == Pool::small) return parked_.park(block);
  zone_for(Pool::large).map.assign(block.range, State::free);
}

Grant PageArena::allocate_slab(std::size_t size, Effort effort) {
  const Grant grant = allocate_in(slab_zone(), size, effort);
  if (grant) slab_bytes_ += size;
  return grant;
}

void PageArena::free_slab(Range slab) {
  slab_zone().map.assign(slab, State::free);
  slab_bytes_ -= slab.size();
}

void PageArena::punch_slab(Range unused) { punch(slab_zone(), unused); }

Refusal PageArena::refill_slab(Range slab, Effort effort) {
  return back(slab_zone(), slab, {}, effort);
}

Grant PageArena::allocate_in(Zone& zone, std::size_t requested, Effort effort) {
  const std::size_t size = block_size(requested);
  const auto hit = best_fit(zone, size);
  const auto block = hit ? Range::at(hit->begin, size) : zone.place(size, holes_);
  if (!block) return Refusal::system;
  if (!hit || holes_.size_in(block->outer(base_page_)) > 0) {
    const Refusal refusal = back(zone, *block, *zone.vacancies(*block), effort);
    if (refusal != Refusal::none) return refusal;
  }
  zone.map.assign(*block, State::used).requested = requested;
  unpoison(*block);
  return block->begin;
}

// After a miss nothing is parked, so every free page can serve the new block.
std::optional<Range> PageArena::best_fit(Zone& zone, std::size_t size) {
  const auto hit = zone.map.best_fit(State::free, size);
  if (hit || parked_.empty()) return hit;
  settle();
  return zone.map.best_fit(State::free, size);
}

// Puts memory behind all of `block`: its holes, and the `missing` huge pages.
Refusal PageArena::back(Zone& zone, Range block, std::vector<Range> missing, Effort effort) {
  const Range touched = block.outer(base_page_);
  // Most programs need a few slabs, and would leave a huge page for them nearly empty.
  const bool is_first_slab = &zone == &slab_zone() && slab_bytes_ == 0;
  const Range wanted =
      effort == Effort::normal && !is_first_slab ? block.outer(kHugePage) : touched;
  const auto donors = find_idle(total_size(missing), block.outer(kHugePage));

  std::size_t taken = holes_.size_in(touched), recycled = 0;
  for (const Range pages : missing) taken += pages.within(wanted).size();
  for (const IdlePages& donor : donors)
    recycled += donor.range.size() - holes_.size_in(donor.range);
  if (taken > recycled) {
    const Refusal refusal = accounts_.admit(taken - recycled, effort);
    if (refusal != Refusal::none) return refusal;
  }
  if (!commit(missing)) return Refusal::system;

  for (const IdlePages& donor : donors) move_in(donor, zone, missing);
  for (const Range pages : missing) take_fresh(zone, pages, wanted);
  refill(zone, touched);
  return Refusal::none;
}

bool PageArena::commit(const std::vector<Range>& missing) {
  if (std::ranges::all_of(missing, [&](Range pages) { return system_.commit(pages); })) return true;
  for (const Range pages : missing) system_.decommit(pages);
  return false;
}

// Moves the donor's pages to the end of `missing`, which shrinks. Any that can't move are released.
void PageArena::move_in(const IdlePages& donor, Zone& zone, std::vector<Range>& missing) {
  Range left = donor.range;
  while (!left.empty()) {
    const Range from{left.end - kHugePage, left.end};
    const Range to{missing.back().end - kHugePage, missing.back().end};
    if (moved_in_.size() >= kMaxMovedBytes || holes_.size_in(from) > 0 ||
        !system_.move_page(from.begin, to.begin)) {
      break;
    }
    moved_in_.add(to);
    zone.map.assign(to, State::free);
    accounts_.moved({from, donor.zone->pool}, {to, zone.pool});
    left.end = from.begin;
    missing.back().end = to.begin;
    if (missing.back().empty()) missing.pop_back();
  }
  vacate({donor.zone, {left.end, donor.range.end}});
  release({donor.zone, left});
}

void PageArena::take_fresh(Zone& zone, Range pages, Range wanted) {
  const Range held = pages.within(wanted);
  for (const Range edge : {Range{pages.begin, held.begin}, Range{held.end, pages.end}}) {
    if (edge.empty()) continue;
    holes_.add(edge);
    system_.allow_huge_pages(edge.outer(kHugePage), false);
  }
  zone.map.assign(pages, State::free);
  accounts_.gained({held, zone.pool});
}

void PageArena::refill(Zone& zone, Range pages) {
  for (const Range hole : holes_.present_in(pages)) {
    holes_.remove(hole);
    const Range around = hole.outer(kHugePage);
    for (Address start = around.begin; start < around.end; start += kHugePage) {
      const Range page = Range::at(start, kHugePage);
      if (holes_.size_in(page) == 0) system_.allow_huge_pages(page, true);
    }
    accounts_.gained({hole, zone.pool});
  }
}

void PageArena::punch(Zone& zone, Range unused) {
  for (const Range pages : holes_.absent_from(unused.inner(base_page_))) {
    // First, or khugepaged would fill the hole again behind our back.
    system_.allow_huge_pages(pages.outer(kHugePage), false);
    if (!system_.discard(pages)) continue;
    holes_.add(pages);
    accounts_.lost({pages, zone.pool});
  }
}

std::size_t PageArena::idle_bytes() const {
  std::size_t total = 0;
  for (const Zone& zone : zones_) total += zone.map.idle_page_bytes();
  return total;
}

// Up to `bytes` of idle huge pages, from the smallest free blocks: large ones fit more requests.
std::vector<PageArena::IdlePages> PageArena::find_idle(std::size_t bytes, Range spared) {
  std::vector<IdlePages> found;
  bytes = round_down(bytes, kHugePage);
  for (Zone& zone : zones_) {
    if (zone.map.idle_page_bytes() == 0) continue;
    const BlockMap::Index& free = zone.map.by_size(State::free);
    for (auto block = free.lower_bound(Range::at(0, kHugePage)); block != free.end(); ++block) {
      if (bytes == 0) return found;
      Range pages = block->inner(kHugePage);
      if (spared.contains(pages.begin)) pages.begin = spared.end;
      if (spared.contains(pages.end - 1)) pages.end = spared.begin;
      if (pages.empty()) continue;
      pages.begin = pages.end - std::min(bytes, pages.size());
      bytes -= pages.size();
      found.push_back({&zone, pages});
    }
  }
  return found;
}

void PageArena::release(const IdlePages& idle) {
  const std::vector<Range> held = holes_.absent_from(idle.range);
  vacate(idle);
  for (const Range pages : held) accounts_.lost({pages, idle.zone->pool});
}

void PageArena::vacate(const IdlePages& idle) {
  if (idle.range.empty()) return;
  idle.zone->map.assign(idle.range, State::vacant);
  system_.decommit(idle.range);
  unpoison(idle.range);
  holes_.remove(idle.range);
  moved_in_.remove(idle.range);
}

void PageArena::release_idle(std::size_t bytes) {
  for (const IdlePages& idle : find_idle(bytes)) release(idle);
}

void PageArena::release_holes() {
  for (Zone& zone : zones_) {
    for (const Range block : zone.map.by_size(State::free)) punch(zone, block);
  }
}

void PageArena::release_address_space() {
  for (Zone& zone : zones_) zone.release_address_space();
}

// Shared with a child, each cached page would be copied at the parent's next write, and split.
void PageArena::before_fork() {
  settle();
  wiped_on_fork_ = find_idle(idle_bytes());
  for (const IdlePages& idle : wiped_on_fork_) system_.wipe_on_fork(idle.range, true);
}

void PageArena::after_fork_in_parent() {
  for (const IdlePages& idle : std::exchange(wiped_on_fork_, {})) {
    if (!system_.wipe_on_fork(idle.range, false)) release(idle);
  }
}

void PageArena::after_fork_in_child() {
  for (const IdlePages& idle : std::exchange(wiped_on_fork_, {})) release(idle);
}

std::vector<Segment> PageArena::segments() const {
  std::vector<Segment> found;
  for (const Zone& zone : zones_) {
    RangeSet committed;
    for (const auto& [address, block] : zone.map.blocks()) {
      if (block.state == State::used || block.state == State::free) committed.add(block.range);
    }
    for (const Range run : committed.present_in({0, ~Address{0}})) {
      for (const Range held : holes_.absent_from(run)) found.push_back({held, zone.pool});
    }
  }
  return found;
}

std::vector<Allocation> PageArena::allocations() const {
  std::vector<Allocation> found;
  for (const Zone* zone : {&zones_[1], &zones_[2]}) {
    for (const auto& [address, block] : zone->map.blocks()) {
      if (block.requested != 0) found.push_back({address, block.requested});
    }
  }
  return found;
}

void PageArena::check() const {
  std::size_t holes = 0;
  for (const Zone& zone : zones_) {
    zone.check();
    for (const auto& [address, block] : zone.map.blocks()) {
      const bool is_slab = block.state == State::used && &zone == &zones_[0];
      if (is_slab || block.state == State::free) holes += holes_.size_in(block.range);
    }
  }
  require(holes == holes_.size(), "holes lie only in free blocks and slabs");
}

}  // namespace torchkeel
